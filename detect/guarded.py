"""What an attacker who knows the detector achieves, on a sample of the report part."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from traso.attacks.methods import Attack
from traso.attacks.verify import Arrays, Block, take_findings
from traso.budget import SLACK, Budget
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.images import Images
from traso.detect.adaptive import adaptive_method
from traso.detect.detector import Detector
from traso.detect.performance import in_report
from traso.evaluation.result import Evaluation
from traso.rates import Rate
from traso.runtime import Runtime

# Multiply-adds of one forward pass over the default sample, which has from 20 to 100 images.
_WORK = {"cpu": 1e10, "cuda": 1e12, "mps": 1e11}
_FEWEST, _MOST = 20, 100


@dataclass(frozen=True)
class Adaptive:
    budget: Budget
    source_index: Tensor  # of images that the model gets right
    slipped: Tensor  # whether an example within the budget is wrong and unflagged
    reliable: bool  # False where the model hid its gradients from the attack

    def metrics(self) -> dict[str, float | None]:
        return {"n_adaptive": len(self.slipped), "undetected_rate/adaptive": Rate.of(self.slipped).value}


def evaluate_adaptive(
    runtime: Runtime,
    detector: Detector,
    images: Images,
    ordinary: Evaluation,
    count: int | None = None,
    *,
    seed: int = 0,
    progress: Progress = no_progress,
    journal: Journal = no_journal,
) -> Adaptive | None:
    """`ordinary` is the evaluation of `images`. The attacker also has its examples, so it never does worse."""
    if count is None:
        count = int(min(max(_WORK[runtime.device.type] / max(1, runtime.cost.multiply_adds), _FEWEST), _MOST))
    sample, budget = images[in_report(images.keys, detector) & ordinary.correct].sample(count, seed), ordinary.budget
    if not len(sample):
        return None
    slipped = torch.zeros_like(ordinary.correct)
    for column in ordinary.columns.values():
        assert column.scores is not None
        within = column.distances[budget.norm] <= budget.eps + SLACK
        slipped |= ordinary.broken_by(column) & within & ~detector.thresholds.flags(column.scores)
    slipped, attack = (
        slipped[torch.isin(images.index, sample.index)],
        Attack("adaptive", adaptive_method(detector), budget),
    )

    def gets_through(source: Images) -> Arrays:
        found = Block.of(runtime, source).attack(attack, seed, stop_early=True)
        flagged = detector.thresholds.flags(detector.scores(runtime, found["images"], found["logits"]))
        masked = take_findings(found)["masked"]
        return {"slipped": found["success"].cpu() & ~flagged, "masked": torch.tensor([masked])}

    def remembered(source: Images) -> Arrays:
        return journal(f"knowing the detector {int(source.index[0])}", partial(gets_through, source))

    blocks: list[Arrays] = []
    if len(rest := sample[~slipped]):
        progress("adaptive attack", 0, 1)
        blocks += runtime.team.share(remembered, runtime.blocks(rest))
        slipped[~slipped] = torch.cat([block["slipped"] for block in blocks])
        progress("adaptive attack", 1, 1)
    return Adaptive(budget, sample.index, slipped, not any(block["masked"] for block in blocks))
