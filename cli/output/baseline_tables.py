"""A comparison with a baseline as tables, for the terminal and the report."""

from collections.abc import Sequence

from traso.cli.output.terminal import Table, percent
from traso.evaluation.comparison import BaselineComparison
from traso.evaluation.result import Evaluation
from traso.rates import Rate

_SHOWN = 10


def baseline_tables(result: Evaluation, classes: Sequence[str]) -> list[Table]:
    if (comparison := result.comparison) is None:
        return []
    tables = [lost_images(result, comparison, classes, _SHOWN), fallen_classes(comparison, classes)]
    return [*(table for table in tables if table.rows), changes(result, comparison, "This model")]


def changes(result: Evaluation, comparison: BaselineComparison, model: str) -> Table:
    rows = []
    for name, paired in comparison.figures.items():
        old, new = (percent(Rate.of(hits).value) for hits in (paired.old, paired.new))
        figure = "Clean" if name == "clean" else f"Robust at {result.budget}"
        rows.append([figure, old, new, paired.difference, paired.difference.lost, paired.difference.gained])
    said = ["In brackets: the paired 95% interval. Lost and gained are images.", *_verdict(comparison)]
    title = f"{model} against {comparison.baseline}, on {len(comparison.labels):,} images"
    title += ": UNRELIABLE" if comparison.doubts else ""
    return Table(title, ["Accuracy", "Baseline", "New", "Change", "Lost", "Gained"], rows, " ".join(said))


def _verdict(comparison: BaselineComparison) -> list[str]:
    """Say how the gate went, and what limits the comparison."""
    gate = comparison.gate
    texts = dict.fromkeys([*(gate.reasons if gate is not None else ()), *comparison.doubts, *comparison.notes])
    limit = f"{100 * (comparison.max_drop or 0):g} points"
    outcome = [] if gate is None else [f"The gate at {limit}: {gate.title}."]
    return [*outcome, *(text[:1].upper() + text[1:] for text in texts)]


def fallen_classes(comparison: BaselineComparison, classes: Sequence[str]) -> Table:
    drops, rows = comparison.class_drops, list[list[object]]()
    found = sum(drop.significant for drop in drops)
    for drop in drops[:_SHOWN]:
        own, verdict = drop.difference, "fell" if drop.significant else "may be noise"
        what = [_class_name(drop.label, classes), drop.figure, verdict]
        rows.append([*what, f"{100 * own.value:+.1f}", own.lost, own.gained, own.total])
    caption = "Some classes always lose a few images by chance. One fell only if that is unlikely for any of them."
    caption += f" {found - _SHOWN} more fell." if found > _SHOWN else ""
    title = "Classes that fell" if found else "No class fell beyond noise; these came nearest"
    return Table(title, ["Class", "Accuracy", "Verdict", "Points", "Lost", "Gained", "Images"], rows, caption)


def lost_images(result: Evaluation, comparison: BaselineComparison, classes: Sequence[str], most: int) -> Table:
    """List the images that became breakable or, if nothing was attacked, wrong."""
    figure, kind = ("robust", "breakable") if comparison.robust else ("clean", "wrong")
    places, rows = comparison.figures[figure].lost.nonzero()[:, 0].tolist(), list[list[object]]()
    for place in places[:most]:
        row, label, answer = (int(own[place]) for own in (result.source_index, result.labels, result.predictions))
        now = "right until attacked" if answer == label else f"taken for {_class_name(answer, classes)}"
        named = [comparison.file_names.get(row)] if comparison.file_names else []
        rows.append([row, *named, _class_name(label, classes), now])
    header = ["Row", *(["File"] if comparison.file_names else []), "Class", "Clean image"]
    caption = f"Rows are of the test split, from 0. The evaluation lists them all, in newly_{kind}."
    first = f", the first {most}" if len(places) > most else ""
    return Table(f"Images that became {kind}: {len(places):,}{first}", header, rows, caption)


def _class_name(label: int, classes: Sequence[str]) -> str:
    return classes[label].partition(",")[0] if 0 <= label < len(classes) else f"class {label}"
