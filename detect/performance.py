"""How well a detector does, on the report part alone."""

from dataclasses import dataclass

import torch

from traso.data.splits import in_part
from traso.detect.detector import Thresholds
from traso.evaluation.result import Evaluation
from traso.rates import Rate


@dataclass(frozen=True)
class AttackPerformance:
    tpr: Rate  # of the successful examples
    auc: float | None  # of `Thresholds.suspicion`
    undetected: Rate  # wrong and unflagged, of the images that were right


@dataclass(frozen=True)
class Performance:
    fpr: Rate  # of all clean images
    accepted: Rate  # clean images that are right and unflagged
    undetected: Rate  # the worst case for each image, over all the attacks
    fooled: Rate  # the same without the detector
    attacks: dict[str, AttackPerformance]

    def metrics(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {"n_report": self.fpr.total, "fpr": self.fpr.value}
        found["accepted_accuracy"] = self.accepted.value
        for label, attack in self.attacks.items():
            found |= {f"tpr/{label}": attack.tpr.value, f"auc/{label}": attack.auc}
        return found | (
            {"undetected_rate": self.undetected.value, "fooled_rate": self.fooled.value} if self.attacks else {}
        )


def performance(result: Evaluation, thresholds: Thresholds) -> Performance:
    """From an evaluation whose scorer gave the detector's distances."""
    from sklearn.metrics import roc_auc_score

    assert result.scores is not None
    report = in_part(result.keys, "report")
    clean, attempts = result.scores[report], report & result.correct
    slipped, fooled, attacks = torch.zeros_like(report), torch.zeros_like(report), {}
    for label, column in result.columns.items():
        assert column.scores is not None
        successes, flagged = result.broken_by(column) & report, thresholds.flags(column.scores)
        slipped, fooled = slipped | (successes & ~flagged), fooled | successes
        suspicion = thresholds.suspicion(torch.cat([clean, column.scores[successes]]))
        is_attack = torch.arange(len(suspicion)) >= len(clean)
        auc = float(roc_auc_score(is_attack.numpy(), suspicion.numpy())) if successes.any() else None
        attacks[label] = AttackPerformance(Rate.of(flagged[successes]), auc, Rate.of((successes & ~flagged)[attempts]))
    alarms = thresholds.flags(clean)
    return Performance(
        Rate.of(alarms),
        Rate.of(result.correct[report] & ~alarms),
        Rate.of(slipped[attempts]),
        Rate.of(fooled[attempts]),
        attacks,
    )
