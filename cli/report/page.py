"""The report as one HTML file."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from traso import __version__
from traso.callbacks import Progress
from traso.cli.figures import robustness
from traso.cli.figures.of_artifacts import features_of, figures_of
from traso.cli.figures.style import styled
from traso.cli.output.naming import summary_of
from traso.cli.output.terminal import plain
from traso.cli.report import tables as names
from traso.cli.report.baselines import AgainstBaseline
from traso.cli.report.collection import Collection
from traso.cli.report.corruptions import UnderCorruptions, under_corruptions
from traso.cli.report.formats import FORMATS
from traso.cli.report.gallery import gallery_of
from traso.cli.report.reproduction import commands_for
from traso.cli.report.summary import summarise
from traso.cli.report.tables import Comparison
from traso.rates import Rate
from traso.store.hdf5.artifact import Artifact, name_of
from traso.store.kinds.detections import read_drift
from traso.store.kinds.model import is_trained

_START = "<!doctype html>\n<!-- A report from traso -->"
# Of each kind of figure. The tables and the lineage leave nothing out.
_MOST = 6
_CAPTIONS = {
    "curve": "An image counts until its nearest example is within ε. The true curve can only be lower.",
    "classes": "Accuracy by class, the least robust first.",
    "corruptions": "Per cent right. Unless all severities were tried, a cell has a fifth of the images, and is rough.",
    "training": "Validation accuracy after each epoch. The upright lines are the checkpoints that were kept.",
    "trade-off": "Each epoch's checkpoint on the validation images. PGD-10 can flatter them all.",
    "strategy": "The attack that each epoch ended on.",
    "search": "How the genetic search converged.",
    "features": "t-SNE of what the last layer sees of PGD-10 examples. Classes that stay apart are harder to confuse.",
    "scores": "Clean images and successful examples. Flagged are those outside the dashed lines, or above a lone one.",
    "sweep": "ROC curves of the transformations, with the lower threshold fixed.",
}


# A figure's section, heading and caption, and how to draw it.
_Job = tuple[str, str, str, Callable[[], Figure | None]]
# The variables of page.html.
Page = dict[str, Any]


def html(page: Page) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, finalize=_printable)
    environment.filters["data_uri"] = _data_uri
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return _START + template.render(page)


def for_server(page: Page) -> Page:
    """Return the page without the user's images and their names, and without the commands, which hold paths."""
    against = [(own.without_file_names(), ()) for own, _ in page["against"]]
    return page | {"galleries": [], "corrupted": [], "commands": [], "against": against}


def compose(
    title: str,
    found: Collection,
    tables: Sequence[Comparison],
    against: Sequence[AgainstBaseline],
    with_gallery: bool,
    progress: Progress,
) -> Page:
    with styled():
        jobs = list(_figure_jobs(found, tables))
        pictures: dict[str, list[dict[str, str]]] = {
            "robustness": [],
            "corruptions": [],
            "training": [],
            "detection": [],
        }
        for number, (section, heading, caption, draw) in enumerate(jobs, 1):
            if figure := draw():
                pictures[section].append({"heading": heading, "caption": caption, "source": _as_svg(figure)})
            progress("drawing", number, len(jobs))
    sets = _one_of_each(found.of_kind("adversarial"), lambda a: (_family(found, a), a.settings["attack"]["name"]))
    galleries = [gallery for stored in sets if with_gallery and (gallery := gallery_of(stored, found))]
    downloads = {
        form.name: (suffix, form.write(tables, against).encode(errors="backslashreplace"))
        for suffix, form in FORMATS.items()
    }
    cards, more = summarise(tables)
    parts = {"title": title, "made": f"{datetime.now(UTC):%Y-%m-%d}", "version": __version__, "most": _MOST}
    parts |= {"cards": cards, "more": more, "tables": tables, "downloads": downloads, "pictures": pictures}
    parts |= {"galleries": galleries, "verdicts": list(_verdicts(found)), "lineage": list(_lineage(found))}
    parts |= {"against": [(own, own.pictures(found) if with_gallery else []) for own in against]}
    parts |= {"corrupted": [(found.member(own.model), own.gallery(found)) for own in _corrupted(found) if with_gallery]}
    parts |= {"of_text": names.OF_TEXT}
    return parts | {"commands": commands_for(found.artifacts), "versions": _versions(found)}


def _figure_jobs(found: Collection, tables: Sequence[Comparison]) -> Iterator[_Job]:
    figures = cache(lambda number: figures_of(found.artifacts[number], found.store))

    def job(section: str, heading: str, artifact: Artifact, name: str) -> _Job:
        number = found.artifacts.index(artifact)
        draw = partial(features_of, artifact) if name == "features" else lambda: figures(number).get(name)
        return section, heading, _CAPTIONS[name], draw

    accuracies = [table for table in tables if table.kind == names.ACCURACY and table.scope.budget]
    yield from _across_models(accuracies)
    evaluations = sorted(found.of_kind("evaluation"), key=_fullness)
    for evaluation in _one_of_each(evaluations, partial(_family, found)):
        yield job("robustness", f"By class: {found.member(evaluation.inputs['model'][0])}", evaluation, "classes")
    for own in _corrupted(found):
        heading = f"By severity: {found.member(own.model)}, on {own.scope.count:,} images"
        yield job("corruptions", heading, own.artifact, "corruptions")
    curved = [each for each in evaluations if any(own["name"] == "nearest" for own in each.settings["attacks"])]
    for evaluation in curved[-_MOST:]:
        yield job("robustness", f"At every ε: {found.member(evaluation.inputs['model'][0])}", evaluation, "curve")
    trained, strategies = [m for m in found.of_kind("model") if is_trained(m)], found.of_kind("strategy")
    for model in _one_of_each(trained, lambda model: found.family(model.digest)):
        parts = [(model, name) for name in ("training", "trade-off", "strategy")]
        parts += [(strategy, "search") for strategy in strategies if strategy.step == model.step]
        yield from (job("training", found.member(model.digest), *part) for part in (*parts, (model, "features")))
    for strategy in [s for s in strategies if s.step not in {model.step for model in trained}][-_MOST:]:
        yield job("training", f"A search: {summary_of(strategy)}", strategy, "search")
    guarded = {each.inputs["detector"][0]: each for each in evaluations if "detector" in each.inputs}
    detectors = sorted(found.of_kind("detector"), key=lambda detector: detector.digest in guarded)
    for detector in _one_of_each(detectors, lambda a: (_family(found, a), found.detector(a.digest))):
        heading = f"Scores of {found.detector(detector.digest)}, on {found.member(detector.inputs['model'][0])}"
        heading += "" if detector.digest in guarded else ": the images that it was fitted and calibrated on"
        yield job("detection", heading, guarded.get(detector.digest, detector), "scores")
    for sweep in found.of_kind("sweep")[-_MOST:]:
        yield job("detection", f"A sweep on {found.member(sweep.inputs['model'][0])}", sweep, "sweep")


def _across_models(tables: Sequence[Comparison]) -> Iterator[_Job]:
    bars = "Bars and bands are 95% intervals, or the standard deviation over seeds. † and ‡ are as in the tables."
    # For each set of images, at the budget where most was measured.
    fullest = sorted(tables, key=lambda table: sum(len(row.cells) for row in table.rows))
    for table in list({table.sample: table for table in fullest if len(table.rows) > 1}.values())[-_MOST:]:
        points = {row.marked: (row.cells[names.CLEAN].estimate, row.cells[names.WORST].estimate) for row in table.rows}
        draw = partial(robustness.draw_trade_off, points, str(table.scope.budget))
        yield "robustness", f"Clean against robust accuracy, on {table.sample}", bars, draw
    curves: dict[tuple[str, str, bool, str], dict[str, dict[float, robustness.Estimate]]] = {}
    marked = {row.model: row.marked for table in tables for row in table.rows if row.marks}
    for table in tables:
        budget = table.scope.budget
        assert budget
        for row in table.rows:
            lines = curves.setdefault((table.sample, budget.norm, budget.quantize, budget.attacker.suffix), {})
            line = lines.setdefault(marked.get(row.model, row.model), {})
            line |= {0.0: row.cells[names.CLEAN].estimate, budget.eps: row.cells[names.WORST].estimate}
    for (sample, norm, _, attacker), lines in curves.items():
        if any(len(line) > 2 for line in lines.values()):
            draw = partial(robustness.draw_against_eps, lines, norm)
            yield "robustness", f"Accuracy against ε{attacker}, on {sample}", bars, draw


def _corrupted(found: Collection) -> list[UnderCorruptions]:
    largest_last = sorted(under_corruptions(found), key=lambda own: own.scope.count)
    return _one_of_each(largest_last, lambda own: found.family(own.model))


def _one_of_each[T](items: Sequence[T], key: Callable[[T], object]) -> list[T]:
    """Keep the last of each family, such as one seed of a recipe."""
    return list({key(item): item for item in items}.values())[-_MOST:]


def _fullness(evaluation: Artifact) -> tuple[object, ...]:
    return bool(evaluation.settings["columns"]), len(evaluation.arrays["labels"]), "detector" in evaluation.inputs


def _family(found: Collection, artifact: Artifact) -> str:
    return found.family(artifact.inputs["model"][0])


def _verdicts(found: Collection) -> Iterator[list[object]]:
    for detections in found.of_kind("detections"):
        model, sides = detections.inputs.get("model", [""])[0], detections.tensor("side")
        for number, name in enumerate(detections.settings["sets"]):
            own = sides[detections.tensor("set") == number]
            detector, drift = found.detector(detections.inputs["detector"][0]), read_drift(detections, name)
            yield [found.member(model), detector, name, Rate.of(own != 0), drift or "–"]


def _lineage(found: Collection) -> Iterator[list[object]]:
    for artifact in found.artifacts:
        inputs = [name_of(kind, digest)[:-10] for kind, digests in artifact.inputs.items() for digest in digests]
        yield [artifact.name, summary_of(artifact), ", ".join(inputs), artifact.provenance.get("created", "")[:10]]


def _versions(found: Collection) -> str:
    used = [artifact.provenance.get("versions", {}) for artifact in found.artifacts]
    versions = {name: sorted({own[name] for own in used if name in own}) for name in ("traso", "python", "torch")}
    return ", ".join(f"{name} {' and '.join(each)}" for name, each in versions.items() if each)


def _as_svg(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _data_uri(file.getvalue(), "image/svg+xml")


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _printable(value: object) -> object:
    return plain(value).plain if type(value) is str else value
