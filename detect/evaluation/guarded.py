"""A model and its detector under attack, also by an attacker who knows the detector."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from traso.attacks.findings import explain
from traso.attacks.methods import Attack
from traso.attacks.verify import Arrays, Block, take_findings
from traso.callbacks import Journal, no_journal
from traso.data.images import Images
from traso.data.splits import split_size_for
from traso.detect.detection import check_shape, detect
from traso.detect.detector import Detector
from traso.detect.evaluation.adaptive import adaptive_method
from traso.detect.evaluation.performance import Performance, in_report, performance, undetected
from traso.detect.evaluation.variation import varying
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.evaluation.run import evaluate
from traso.rates import Rate
from traso.runtime import Runtime
from traso.steps.attack import SetStream, attack
from traso.steps.context import Context, Data, paired_runtime
from traso.steps.corruptions import with_corruptions
from traso.steps.evaluate import EvaluationRequest, log_findings, plan_evaluation, prepare_comparison
from traso.steps.request import AttackRequest, fingerprint
from traso.threats import Threat

log = logging.getLogger(__name__)
# Multiply-adds of one forward pass over the default sample, which has from 20 to 100 images.
_WORK = {"cpu": 1e10, "cuda": 1e12, "mps": 1e11}
_FEWEST, _MOST = 20, 100


@dataclass(frozen=True)
class Adaptive:
    budget: Threat
    source_index: Tensor  # of images that the model gets right
    evaded: Tensor  # whether an example within the budget is wrong and unflagged
    reliable: bool  # False where the ensemble, from which it starts, left doubt

    @property
    def undetected(self) -> Rate:
        return Rate.of(self.evaded)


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
            found |= {"n_adaptive": len(self.adaptive.evaded), "undetected_rate/adaptive": rate}
            found["reliable/adaptive"] = self.adaptive.reliable
            found["reliable"] = self.model.reliable and self.adaptive.reliable
        return found


def attack_guarded(
    model: nn.Module, detector: Detector, data: Data, request: AttackRequest, context: Context
) -> Iterator[SetStream]:
    """Run the attack step with one more attack to choose from: the one that knows the detector."""
    request = replace(request, more={"adaptive": adaptive_method(detector)})
    for stream in attack(model, data, request, context, detector.reading_of(model)):
        check_shape(detector, stream.images)
        yield stream


def undetected_rate(runtime: Runtime, detector: Detector, examples: Images, success: Tensor, attempted: Tensor) -> Rate:
    """Measure how much of a finished set gets through, on the report part."""
    through = undetected(success, detect(runtime, detector, examples).distance, detector.thresholds)
    return Rate.of(through[attempted & in_report(examples.keys, detector.seen_keys)])


def evaluate_guarded(
    model: nn.Module,
    detector: Detector,
    data: Data,
    request: EvaluationRequest,
    context: Context,
    adaptive_limit: int | None = None,
) -> GuardedEvaluation:
    """Run the evaluation step with the detector's figures, and attack both on `adaptive_limit` report images."""
    request = replace(request, more={"adaptive": adaptive_method(detector)})
    images, attacks, budgets = plan_evaluation(model, data, request, context)
    wants_none = request.attacks == ["none"] and request.gates.max_undetected_rate is None
    if adaptive_limit is not None and adaptive_limit < 0:
        raise InputError("`adaptive_limit` must be 0 or more.")
    if adaptive_limit and budgets[0].attacker.only_asks:
        raise InputError(f"`adaptive_limit` needs an attacker with gradients, and this one gets {budgets[0].attacker}.")
    if adaptive_limit is None and (request.names_adaptive or wants_none):
        adaptive_limit = 0
    context.name_run(f"{budgets[-1]} with {detector.fitted.method.name}")
    check_shape(detector, images)
    runtime = paired_runtime(model, data, images, context, detector.reading_of(model))
    if not (report := in_report(images.keys, detector.seen_keys)).any():
        raise InputError(
            f"A detector's figures come from the report part, and none of these {len(images)} images is in it. "
            f"Give about {split_size_for(_FEWEST, 'report')} or more that it was not calibrated on."
        )
    compared = prepare_comparison(data, request, images, attacks, budgets)
    journal = context.journal(runtime, fingerprint(attacks), repr(budgets), images.index.tolist(), adaptive_limit)
    how: dict[str, Any] = {"seed": context.seed, "progress": context.progress, "journal": journal}
    how |= {"scorer": partial(detector.scores, runtime)}
    how |= {"varying": varying(runtime, detector, images[report], context.seed)}
    result = evaluate(runtime, images, attacks, budgets, request.sets, **how)
    adaptive = evaluate_adaptive(runtime, detector, images, result, adaptive_limit, context, journal)
    result = with_corruptions(result, runtime, images, request, context, journal)
    log_findings(result)
    if adaptive and not adaptive.reliable:
        log.warning("The adaptive attack is unreliable: the ensemble, from which it starts, left doubt.")
    return GuardedEvaluation(compared(result), performance(result, detector.thresholds, report), adaptive)


def evaluate_adaptive(
    runtime: Runtime,
    detector: Detector,
    images: Images,
    ordinary: Evaluation,
    count: int | None,
    context: Context,
    journal: Journal = no_journal,
) -> Adaptive | None:
    """Attack the model and the detector together, on a sample of the report part.

    `ordinary` is the evaluation of `images`. The attacker also has its examples, so it never does worse.
    """
    if ordinary.budget.attacker.only_asks or (count is None and not ordinary.budget.has_steps):
        return None
    if count is None:
        count = int(min(max(_WORK[runtime.device.type] / max(1, runtime.cost.multiply_adds), _FEWEST), _MOST))
    budget, seed, progress = ordinary.budget, context.seed, context.progress
    sample = images[in_report(images.keys, detector.seen_keys) & ordinary.correct].sample(count, seed)
    if not len(sample):
        return None
    evaded = torch.zeros_like(ordinary.correct)
    for column in ordinary.columns.values():
        assert column.scores is not None
        evaded |= undetected(ordinary.broken_within(column, budget), column.scores, detector.thresholds)
    evaded = evaded[torch.isin(images.index, sample.index)]
    knowing = Attack("adaptive", adaptive_method(detector), budget)

    def gets_through(source: Images) -> Arrays:
        found = Block.of(runtime, source).attack(knowing, seed, stop_early=True)
        scores = detector.scores(runtime, found["images"], found["logits"])
        doubt = torch.tensor([any(own.unreliable for own in explain(take_findings(found), len(source)).values())])
        return {"slipped": undetected(found["success"].cpu(), scores, detector.thresholds), "in_doubt": doubt}

    def remembered(source: Images) -> Arrays:
        return journal(f"knowing the detector {int(source.index[0])}", partial(gets_through, source))

    blocks: list[Arrays] = []
    if len(rest := sample[~evaded]):
        progress("adaptive attack", 0, 1)
        blocks += runtime.team.share(remembered, runtime.blocks(rest))
        evaded[~evaded] = torch.cat([block["slipped"] for block in blocks])
        progress("adaptive attack", 1, 1)
    return Adaptive(budget, sample.index, evaded, not any(block["in_doubt"] for block in blocks))
