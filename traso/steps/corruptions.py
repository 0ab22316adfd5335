"""The part of the evaluation step that measures accuracy under the common corruptions."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from traso.callbacks import Journal
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation.corruptions import evaluate_corruptions
from traso.evaluation.result import Evaluation
from traso.runtime import Runtime
from traso.steps.context import Context

if TYPE_CHECKING:
    from traso.steps.evaluate import EvaluationRequest

log = logging.getLogger(__name__)


def plan_corruptions(request: EvaluationRequest) -> EvaluationRequest:
    """Leave the default attack out if corruptions are all that was asked for."""
    if request.corruptions not in (False, True, "all"):
        raise InputError(f"`corruptions` takes True, or 'all' for every severity; got {request.corruptions!r}.")
    of_attacks = (request.attacks, request.suite, request.settings, request.sets, request.baseline, request.more)
    of_threats = (request.curve, request.access, *vars(request.budgets).values())
    wants_attack = any([*of_attacks, *of_threats, request.gates.need_reliable_attack])
    return replace(request, attacks=["none"]) if _wants_corruptions(request) and not wants_attack else request


def with_corruptions(
    result: Evaluation, runtime: Runtime, images: Images, request: EvaluationRequest, context: Context, journal: Journal
) -> Evaluation:
    if not _wants_corruptions(request):
        return result
    if request.baseline:
        log.warning("Accuracy under corruptions is not compared with the baseline's.")
    if not result.columns:
        context.name_run("under corruptions")
    every = request.corruptions == "all"
    found = evaluate_corruptions(
        runtime, images, all_severities=every, seed=context.seed, progress=context.progress, journal=journal
    )
    return replace(result, corruptions=found)


def _wants_corruptions(request: EvaluationRequest) -> bool:
    return bool(request.corruptions) or request.gates.min_corruption_accuracy is not None
