"""The step that measures clean and robust accuracy."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from traso.attacks.methods import Attack, plan_attacks, without_thorough
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation import run
from traso.evaluation.gates import Gates
from traso.evaluation.result import Evaluation
from traso.evaluation.run import AdversarialSet
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.steps.request import AttackRequest, fingerprint
from traso.threats import Threat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationRequest(AttackRequest):
    sets: Sequence[AdversarialSet] = ()
    gates: Gates = field(default_factory=Gates)
    rows: Tensor | None = None  # of the test split, to score only these


def evaluate(model: nn.Module, data: Data, request: EvaluationRequest, context: Context) -> Evaluation:
    """Score the test images under the attacks and the sets. `detect` has the same step with a detector."""
    images, attacks, budgets = plan_evaluation(model, data, request, context)
    context.name_run(str(budgets[-1]))
    runtime = paired_runtime(model, data, images, context)
    journal = context.journal(runtime, fingerprint(attacks), repr(budgets), images.index.tolist())
    result = run.evaluate(
        runtime, images, attacks, budgets, request.sets, seed=context.seed, progress=context.progress, journal=journal
    )
    log_findings(result)
    return result


def plan_evaluation(
    model: nn.Module, data: Data, request: EvaluationRequest, context: Context
) -> tuple[Images, list[Attack], list[Threat]]:
    """Choose the images, the attacks and the budgets."""
    images = request.chosen(held_out_images(model, data))
    if not images.are_labelled:
        raise InputError(
            "Accuracy needs labels, and these images have none. Give class folders or a CSV file; in Python, labels "
            "after the images or in a loader's batches. Without, an attack says how often an answer can be changed."
        )
    attacks, budgets = request.plan(model, "ensemble", [stored.budget for stored in request.sets])
    if request.gates.min_robust_accuracy is not None and not attacks and not request.sets:
        raise InputError("`min_robust_accuracy` needs an attack. Leave `attack` none out.")
    if request.gates.need_reliable_attack and (lacking := without_thorough(attacks, budgets)):
        log.info("A gate needs a figure that can be quoted, so the ensemble runs too.")
        attacks += plan_attacks(["ensemble"], lacking)
    for stored in request.sets:
        images = images.at_rows(stored.images.index)
    if not len(images):
        raise InputError("The adversarial sets have no test image in common. Make them with one `limit` and `seed`.")
    if request.rows is not None:
        if len(missing := request.rows[~torch.isin(request.rows, images.index)]):
            raise InputError(
                f"`indices` lists row {int(missing[0])}, which is not among the {len(images)} test images to be "
                "scored. Rows count from 0."
            )
        images = images.at_rows(request.rows)
    return images.sample(context.limit, context.seed), attacks, budgets


def log_findings(result: Evaluation) -> None:
    for finding in result.findings.values():
        prefix = "The robust accuracy is unreliable. " if finding.unreliable and result.columns else ""
        log.warning("%s%s", prefix, finding.text)
