"""The step that measures clean and robust accuracy."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from traso.attacks.methods import Attack, plan_asking, plan_attacks, without_thorough
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation import run
from traso.evaluation.gates import Gates
from traso.evaluation.result import Evaluation
from traso.evaluation.run import AdversarialSet
from traso.steps.access import check_same_attacker
from traso.steps.baseline import Baseline, compare, log_comparison
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.steps.corruptions import plan_corruptions, with_corruptions
from traso.steps.request import AttackRequest, fingerprint
from traso.threats import Threat, Union
from traso.threats.attacker import WHITE_BOX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationRequest(AttackRequest):
    sets: Sequence[AdversarialSet] = ()
    gates: Gates = field(default_factory=Gates)
    curve: bool = False  # also seek each image's nearest example
    rows: Tensor | None = None  # of the test split, to score only these
    baseline: Baseline | None = None
    corruptions: bool | str = False  # "all" for every severity, in place of a random one


def evaluate(model: nn.Module, data: Data, request: EvaluationRequest, context: Context) -> Evaluation:
    """Score the test images under the attacks and the sets. `detect` has the same step with a detector."""
    images, attacks, budgets = plan_evaluation(model, data, request, context)
    context.name_run(str(Union.of_largest(budgets)))
    runtime = paired_runtime(model, data, images, context)
    compared = prepare_comparison(data, request, images, attacks, budgets)
    journal = context.journal(runtime, fingerprint(attacks), repr(budgets), images.index.tolist())
    result = run.evaluate(
        runtime, images, attacks, budgets, request.sets, seed=context.seed, progress=context.progress, journal=journal
    )
    log_findings(result)
    return compared(with_corruptions(result, runtime, images, request, context, journal))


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
    attacks, budgets = _plan_attacks(model, images, plan_corruptions(request))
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
    if request.baseline:
        images = request.baseline.shared_images(model, data, images)
    return images.sample(context.limit, context.seed), attacks, budgets


def _plan_attacks(model: nn.Module, images: Images, request: EvaluationRequest) -> tuple[list[Attack], list[Threat]]:
    baseline, gates = request.baseline, request.gates
    known = [replace(own.budget, attacker=WHITE_BOX) if own.transfer else own.budget for own in request.sets]
    if gates.max_drop is not None and baseline is None:
        raise InputError("`max_drop` needs something to compare with. Give `baseline` a model or an evaluation.")
    attacks, budgets = (
        baseline.plan_attacks(model, images, request, known)
        if baseline
        else request.plan(model, images, "ensemble", known)
    )
    if request.curve and all(one.name != "nearest" for one in attacks):
        attacks += plan_attacks(["nearest"], budgets)
    if gates.min_robust_accuracy is not None and not attacks and not request.sets:
        raise InputError("`min_robust_accuracy` needs an attack. Leave `attack` none out.")
    gates_robust_drop = gates.max_drop is not None and request.attacks != ["none"]
    for stored in request.sets:
        if not stored.transfer:
            check_same_attacker(f"The set {stored.name}", stored.budget.attacker, budgets[0].attacker)
    if budgets[0].attacker.only_asks:
        if gates.need_reliable_attack or gates_robust_drop:
            gates.check_meant_for(budgets[0].attacker, stated=request.access is not None)
            attacks += [attack for attack in plan_asking(budgets) if attack not in attacks]
    elif (gates.need_reliable_attack or gates_robust_drop) and (lacking := without_thorough(attacks, budgets)):
        log.info("A gate needs a figure that can be quoted, so the ensemble runs too.")
        attacks += plan_attacks(["ensemble"], lacking)
    return attacks, budgets


def prepare_comparison(
    data: Data, request: EvaluationRequest, images: Images, attacks: Sequence[Attack], budgets: Sequence[Threat]
) -> Callable[[Evaluation], Evaluation]:
    """Measure the baseline, if any, before the model's work. Returns the function that adds the comparison."""
    if (baseline := request.baseline) is None:
        return lambda result: result
    earlier = baseline.measure(data, images, attacks, budgets)

    def compared(result: Evaluation) -> Evaluation:
        log_comparison(comparison := compare(result, earlier, baseline, data, request.gates.max_drop))
        return replace(result, comparison=comparison)

    return compared


def log_findings(result: Evaluation) -> None:
    for finding in result.findings.values():
        prefix = "The robust accuracy is unreliable. " if finding.unreliable and result.columns else ""
        log.warning("%s%s", prefix, finding.text)
