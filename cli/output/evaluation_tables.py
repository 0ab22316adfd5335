"""An evaluation as tables."""

import math
from collections.abc import Sequence

from traso.cli.output.baseline_tables import baseline_tables
from traso.cli.output.corruption_tables import corruption_tables
from traso.cli.output.query_tables import with_queries
from traso.cli.output.terminal import Table, percent
from traso.detect.detector import Detector
from traso.detect.evaluation.guarded import Adaptive
from traso.detect.evaluation.performance import Performance
from traso.detect.transforms.variations import VARIATIONS
from traso.evaluation.result import Evaluation
from traso.rates import Rate
from traso.threats import THREATS

_CLASSES_SHOWN = 10
_PERCENTILES = (10, 25, 50, 75, 90)


def evaluation_tables(
    result: Evaluation,
    classes: Sequence[str],
    detector: Detector | None,
    guarded: Performance | None,
    adaptive: Adaptive | None,
) -> list[Table]:
    tables = [_by_attack(result)] if result.columns else []
    tables += [_nearest(result)] if result.curves else []
    if detector and guarded:
        tables += [_false_alarms(guarded, classes), _varied_alarms(guarded, detector.thresholds.fpr_bound)]
        tables += [_varied_examples(guarded)] if guarded.attacks else []
        tables += [_detection(detector, guarded, adaptive)]
    return [
        *tables,
        _by_budget(result, classes),
        *corruption_tables(result.corruptions),
        *baseline_tables(result, classes),
    ]


def _by_attack(result: Evaluation) -> Table:
    rows = [
        [label, column.budget, result.accuracy(column), result.median_distance(column)]
        for label, column in result.columns.items()
    ]
    table = Table("Accuracy under each attack", ["attack", "budget", "accuracy", "median distance"], rows)
    return with_queries(table, [result.median_queries(own) for own in result.columns.values()], result.budget.attacker)


def _nearest(result: Evaluation) -> Table:
    rows = []
    for norm, curve in result.curves.items():
        sizes, kind = curve[result.correct].sort().values, THREATS[norm]
        shown = [float(sizes[(len(sizes) - 1) * share // 100]) if len(sizes) else math.inf for share in _PERCENTILES]
        rows.append([kind.title, *(kind.format(own, roughly=True) if own < math.inf else None for own in shown)])
    caption = "Of the images that are right. The true sizes can only be smaller."
    return Table("The smallest perturbation that breaks", ["norm", *(f"{n}%" for n in _PERCENTILES)], rows, caption)


def _by_budget(result: Evaluation, classes: Sequence[str]) -> Table:
    robust = {str(budget): result.robust(budget) for budget in (*result.budgets, result.budget) if result.columns}
    rows = []
    for name, hits in {"clean": result.correct, **robust}.items():
        worst, rate = result.worst_class(hits)
        worst_name = classes[worst] if classes else f"class {worst}"
        rows.append([name, Rate.of(hits), percent(result.balanced(hits)), f"{percent(rate.value)} ({worst_name})"])
    caption = "In brackets: counts, and the 95% interval."
    if robust:
        caption += " An image is robust only if no example within the budget breaks it."
    title = "Clean and robust accuracy" if robust else "Clean accuracy"
    title += ": UNRELIABLE, for the reasons above" if result.doubts else ""
    return Table(title, ["budget", "accuracy", "balanced", "worst class"], rows, caption)


def _detection(detector: Detector, guarded: Performance, adaptive: Adaptive | None) -> Table:
    rows: list[list[object]] = [["clean", guarded.fpr, None, None]]
    rows += [[label, a.tpr, a.auc, a.undetected] for label, a in guarded.attacks.items()]
    rows += [["worst of those", None, None, guarded.undetected]] if guarded.attacks else []
    rows += [[f"adaptive, {adaptive.budget}", None, None, adaptive.undetected]] if adaptive else []
    caption = (
        f"False positives are guaranteed at most {detector.thresholds.fpr_bound:.2%}. "
        f"Clean images right and accepted: {guarded.accepted}. Flagged is out of the successful examples, and "
        "the last column out of the images that were right. Only an adaptive attack knows the detector."
    )
    title = f"Detector ({detector.fitted}), on {guarded.fpr.total} report images"
    return Table(title, ["images", "flagged", "AUC", "wrong and unflagged"], rows, caption)


def _varied_alarms(guarded: Performance, bound: float) -> Table:
    rows: list[list[object]] = [["none", None, guarded.fpr]]
    for kind, rate in guarded.varied_fpr.items():
        rows.append([kind, VARIATIONS[kind], f"{rate}, ABOVE THE BOUND" if rate.interval[0] > bound else rate])
    caption = f"Each clean image gets a strength of its own from that range. The detector's bound is {bound:.2%}."
    return Table("False positives under harmless changes", ["change", "strength", "flagged"], rows, caption)


def _varied_examples(guarded: Performance) -> Table:
    rows = [[label, kind, v.success, v.tpr] for label, a in guarded.attacks.items() for kind, v in a.varied.items()]
    caption = "Flagged is out of the successful examples that still fool the model after the change."
    header = ["attack", "change", "still wrong", "flagged"]
    return Table("Examples that were saved or resized on their way in", header, rows, caption)


def _false_alarms(guarded: Performance, classes: Sequence[str]) -> Table:
    # By the low end of the interval, or a class of one flagged image would lead.
    worst = sorted(guarded.fpr_by_class.items(), key=lambda entry: entry[1].interval[0], reverse=True)[:_CLASSES_SHOWN]
    rows = [[classes[label] if classes else f"class {label}", rate] for label, rate in worst]
    caption = "The guarantee is for all classes together, and one class can get more than its share."
    return Table("False positives by class, the highest first", ["class", "flagged"], rows, caption)
