"""How well a detector does, on the report part alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from traso.data.splits import in_part
from traso.detect.calibration.thresholds import Thresholds
from traso.detect.evaluation.curves import AUROC
from traso.detect.transforms.variations import VARIATIONS
from traso.evaluation.result import Evaluation, Varied
from traso.rates import Rate, rates_by_class

# With more classes than this, the metrics name only the worst.
_NAMED_CLASSES = 20


@dataclass(frozen=True)
class VariedPerformance:
    """What is left of an attack once its examples have been through a harmless change."""

    success: Rate  # examples that still fool the model, of those that did
    tpr: Rate  # of those that still do


@dataclass(frozen=True)
class AttackPerformance:
    tpr: Rate  # of the successful examples
    auc: AUROC | None  # of `Thresholds.suspicion`
    undetected: Rate  # wrong and unflagged, of the images that were right
    varied: dict[str, VariedPerformance]  # by the kind of change


@dataclass(frozen=True)
class Performance:
    fpr: Rate  # of all clean images
    fpr_by_class: dict[int, Rate]
    accepted: Rate  # clean images that are right and unflagged
    undetected: Rate  # the worst case for each image, over all the attacks
    fooled: Rate  # the same without the detector
    attacks: dict[str, AttackPerformance]
    varied_fpr: dict[str, Rate]  # of clean images, after each kind of harmless change

    def metrics(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {"n_report": self.fpr.total, "fpr": self.fpr.value}
        found["worst_class_fpr"] = max((rate.count / rate.total for rate in self.fpr_by_class.values()), default=None)
        if len(self.fpr_by_class) <= _NAMED_CLASSES:
            found |= {f"fpr/class-{label}": rate.value for label, rate in self.fpr_by_class.items()}
        found["accepted_accuracy"] = self.accepted.value
        if self.varied_fpr:
            found["worst_varied_fpr"] = max(rate.value or 0 for rate in self.varied_fpr.values())
            found["n_varied"] = max(rate.total for rate in self.varied_fpr.values())
            found |= {f"varied_fpr/{kind}": rate.value for kind, rate in self.varied_fpr.items()}
        for label, attack in self.attacks.items():
            found |= {f"tpr/{label}": attack.tpr.value, f"auc/{label}": attack.auc.value if attack.auc else None}
            found[f"undetected_rate/{label}"] = attack.undetected.value
            for kind, own in attack.varied.items():
                found[f"varied_success_rate/{kind}/{label}"] = own.success.value
                found[f"varied_tpr/{kind}/{label}"] = own.tpr.value
        if self.attacks:
            found |= {"undetected_rate": self.undetected.value, "fooled_rate": self.fooled.value}
        return found


def in_report(keys: Tensor, calibrated_on: Tensor) -> Tensor:
    """Mark the report part, less any copies of the images from elsewhere that the detector was calibrated on."""
    return in_part(keys, "report") & ~torch.isin(keys, calibrated_on)


def undetected(wrong: Tensor, scores: Tensor, thresholds: Thresholds) -> Tensor:
    """Mark the examples that get through: those that are wrong and unflagged."""
    return wrong & ~thresholds.flags(scores).to(wrong.device)


def performance(result: Evaluation, thresholds: Thresholds, report: Tensor) -> Performance:
    """Work out a detector's figures, from an evaluation that it scored, on the rows that `report` marks."""
    assert result.scores is not None
    clean, attempts = result.scores[report], report & result.correct
    evaded, fooled, attacks = torch.zeros_like(report), torch.zeros_like(report), {}
    for label, column in result.columns.items():
        assert column.scores is not None
        successes = result.broken_by(column) & report
        scores, through = column.scores[successes], undetected(successes, column.scores, thresholds)
        evaded, fooled = evaded | through, fooled | successes
        auc = AUROC.of(thresholds.suspicion(clean), thresholds.suspicion(scores)) if len(scores) else None
        varied = {}
        for kind, own in _in_order(column.varied).items():
            still = (tried := own.tried & successes) & (own.predictions != result.labels)
            varied[kind] = VariedPerformance(Rate.of(still[tried]), Rate.of(thresholds.flags(own.scores[still])))
        attacks[label] = AttackPerformance(Rate.of(thresholds.flags(scores)), auc, Rate.of(through[attempts]), varied)
    changed = {kind: own.scores[own.tried & report] for kind, own in _in_order(result.varied).items()}
    alarms = thresholds.flags(clean)
    return Performance(
        Rate.of(alarms),
        rates_by_class(alarms, result.labels[report]),
        Rate.of(result.correct[report] & ~alarms),
        Rate.of(evaded[attempts]),
        Rate.of(fooled[attempts]),
        attacks,
        {kind: Rate.of(thresholds.flags(scores)) for kind, scores in changed.items()},
    )


def _in_order(varied: Mapping[str, Varied]) -> dict[str, Varied]:
    return {kind: varied[kind] for kind in VARIATIONS if kind in varied}
