"""A model and its detector under attack, also by an attacker who knows the detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from traso.attacks.findings import explain
from traso.attacks.methods import Attack
from traso.attacks.verify import Arrays, Block, take_findings
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.images import Images
from traso.data.splits import split_size_for
from traso.detect.detection import check_shape
from traso.detect.detector import Detector
from traso.detect.evaluation.adaptive import adaptive_method
from traso.detect.evaluation.performance import Performance, in_report, performance
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.evaluation.run import AdversarialSet, evaluate
from traso.rates import Rate
from traso.runtime import Runtime
from traso.threats.threat import Threat

# Multiply-adds of one forward pass over the default sample, which has from 20 to 100 images.
_WORK = {"cpu": 1e10, "cuda": 1e12, "mps": 1e11}
_FEWEST, _MOST = 20, 100


@dataclass(frozen=True)
class Adaptive:
    budget: Threat
    source_index: Tensor  # of images that the model gets right
    slipped: Tensor  # whether an example within the budget is wrong and unflagged
    reliable: bool  # False where the ensemble, from which it starts, left doubt

    @property
    def undetected(self) -> Rate:
        return Rate.of(self.slipped)


@dataclass(frozen=True)
class GuardedEvaluation:
    model: Evaluation  # as if there were no detector
    detector: Performance
    adaptive: Adaptive | None

    def metrics(self) -> dict[str, float | None]:
        found = self.model.metrics() | self.detector.metrics()
        if self.adaptive:
            # A stored adaptive set has the same name, and the stronger of the two stands.
            rate = max(self.adaptive.undetected.value or 0, found.get("undetected_rate/adaptive") or 0)
            found |= {"n_adaptive": len(self.adaptive.slipped), "undetected_rate/adaptive": rate}
            found["reliable/adaptive"] = self.adaptive.reliable
            found["reliable"] = self.model.reliable and self.adaptive.reliable
        return found


def evaluate_guarded(
    runtime: Runtime,
    detector: Detector,
    images: Images,
    attacks: Sequence[Attack],
    budgets: Sequence[Threat],
    sets: Sequence[AdversarialSet] = (),
    adaptive_limit: int | None = None,
    **how: Any,
) -> GuardedEvaluation:
    """`how` is the seed, the progress and the journal."""
    check_shape(detector, images)
    if not (report := in_report(images.keys, detector.seen_keys)).any():
        raise InputError(
            f"A detector's figures come from the report part, and none of these {len(images)} images is in it. "
            f"Give about {split_size_for(_FEWEST, 'report')} or more that it was not calibrated on."
        )
    result = evaluate(runtime, images, attacks, budgets, sets, scorer=partial(detector.scores, runtime), **how)
    adaptive = evaluate_adaptive(runtime, detector, images, result, adaptive_limit, **how)
    return GuardedEvaluation(result, performance(result, detector.thresholds, report), adaptive)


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
    budget = ordinary.budget
    sample = images[in_report(images.keys, detector.seen_keys) & ordinary.correct].sample(count, seed)
    if not len(sample):
        return None
    slipped = torch.zeros_like(ordinary.correct)
    for column in ordinary.columns.values():
        assert column.scores is not None
        slipped |= ordinary.broken_within(column, budget) & ~detector.thresholds.flags(column.scores)
    slipped = slipped[torch.isin(images.index, sample.index)]
    attack = Attack("adaptive", adaptive_method(detector), budget)

    def gets_through(source: Images) -> Arrays:
        found = Block.of(runtime, source).attack(attack, seed, stop_early=True)
        flagged = detector.thresholds.flags(detector.scores(runtime, found["images"], found["logits"]))
        findings = explain(take_findings(found), len(source)).values()
        in_doubt = any(finding.unreliable for finding in findings)
        return {"slipped": found["success"].cpu() & ~flagged, "in_doubt": torch.tensor([in_doubt])}

    def remembered(source: Images) -> Arrays:
        return journal(f"knowing the detector {int(source.index[0])}", partial(gets_through, source))

    blocks: list[Arrays] = []
    if len(rest := sample[~slipped]):
        progress("adaptive attack", 0, 1)
        blocks += runtime.team.share(remembered, runtime.blocks(rest))
        slipped[~slipped] = torch.cat([block["slipped"] for block in blocks])
        progress("adaptive attack", 1, 1)
    return Adaptive(budget, sample.index, slipped, not any(block["in_doubt"] for block in blocks))
