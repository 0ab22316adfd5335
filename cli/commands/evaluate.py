"""`traso evaluate`."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.errors import InputError, blame_input

if TYPE_CHECKING:
    from traso.cli.framework.step import Step
    from traso.data.images import Images
    from traso.evaluation.result import Evaluation

log = logging.getLogger(__name__)
_ATTACK = f"{options.METHODS_HELP} By default ensemble; none runs no attack."


@step_command("evaluate", writes="evaluation", takes=("model", "data", "adversarial", "detector"), shared=True)
def evaluate(
    step: "Step",
    attack: Annotated[list[str] | None, Option(metavar="NAMES", help=_ATTACK, rich_help_panel=options.ATTACKS)] = None,
    suite: options.Suite = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    restarts: options.Restarts = None,
    param: options.Param = None,
    quantize: options.Quantize = False,
    indices: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score these rows of the test split, from 0.", rich_help_panel=options.INPUTS),
    ] = None,
    min_robust_accuracy: Annotated[float | None, options.number_option("A fraction.", options.GATES)] = None,
    min_clean_accuracy: Annotated[float | None, options.number_option("A fraction.", options.GATES)] = None,
    max_undetected_rate: Annotated[
        float | None, options.number_option("A fraction. The adaptive attack counts.", options.GATES)
    ] = None,
    adaptive_limit: Annotated[
        int | None,
        Option(min=0, help="Report images for the attack that knows the detector.", rich_help_panel=options.ATTACKS),
    ] = None,
) -> Outcome | None:
    """Measure clean and robust accuracy, and a detector if one is given.

    Example: traso evaluate --model model.h5 --data cifar10 --eps 8/255 --min-robust-accuracy 0.4
    """
    from traso.attacks.methods import plan_attacks, without_thorough
    from traso.cli.framework.attack_plan import asks_for_adaptive, fingerprint, plan
    from traso.cli.output.evaluation_tables import evaluation_tables
    from traso.detect.evaluation.guarded import evaluate_guarded
    from traso.evaluation import run
    from traso.store.kinds.evaluation import write_evaluation
    from traso.threats.table import in_order

    gates = {"clean": min_clean_accuracy, "robust": min_robust_accuracy}
    options.check_fractions(min_clean_accuracy=min_clean_accuracy, min_robust_accuracy=min_robust_accuracy)
    options.check_fractions(max_undetected_rate=max_undetected_rate)
    settings = options.attack_settings(param, steps=steps, step_size=step_size, restarts=restarts)
    inputs = step.inputs
    names = options.words(attack)
    needs_detector = max_undetected_rate is not None or (
        bool(adaptive_limit) and "adaptive_limit" not in step.asked.from_file
    )
    if needs_detector and not inputs.resolver.given("detector"):
        raise InputError("--max-undetected-rate and --adaptive-limit need a detector. Give one with --detector.")
    detector, images, sets = inputs.detector(required=False), inputs.test_images(), inputs.sets()
    if not images.are_labelled:
        raise InputError(
            "Accuracy needs labels, and these images have none. Give class folders or a CSV file. Without labels, "
            "`traso attack` says how often the model's answer can be changed."
        )
    budgets = inputs.budgets(options.numbers(eps), norm, sets, quantize=quantize)
    attacks = plan(names, "ensemble", suite, budgets, settings, detector=detector)
    if suite and not eps:
        own = {one.budget for one in attacks if one.budget.bounded}
        budgets = sorted(own, key=in_order)
    if min_robust_accuracy is not None and not attacks and not sets:
        raise InputError("--min-robust-accuracy needs an attack. Leave --attack none out.")
    has_gate = min_robust_accuracy is not None or max_undetected_rate is not None
    if has_gate and (lacking := without_thorough(attacks, budgets)):
        log.info("A gate needs a figure that can be quoted, so the ensemble runs too.")
        attacks += plan_attacks(["ensemble"], lacking)
    if adaptive_limit is None and (asks_for_adaptive(names) or (names == ["none"] and not needs_detector)):
        adaptive_limit = 0
    images = run.shared_images(images, sets)
    images = (_listed(images, indices) if indices else images).sample(step.limit, step.seed)
    step.name_run(f"{budgets[-1]}" + (f" with {detector.fitted.method.name}" if detector else ""))
    runtime = step.runtime(images)
    with step.journal(runtime, fingerprint(attacks), repr(budgets), images.index.tolist(), adaptive_limit) as journal:
        how: dict[str, Any] = {"seed": step.seed, "progress": step.progress, "journal": journal}
        if detector:
            both = evaluate_guarded(runtime, detector, images, attacks, budgets, sets, adaptive_limit, **how)
            result, guarded, adaptive, metrics = both.model, both.detector, both.adaptive, both.metrics()
        else:
            result = run.evaluate(runtime, images, attacks, budgets, sets, **how)
            guarded, adaptive, metrics = None, None, result.metrics()
        if not step.team.is_main_process:
            return None
        with step.output("evaluation") as writer:
            write_evaluation(writer, result, attacks, metrics, adaptive)
    for finding in result.findings.values():
        log.warning(
            "%s%s", "The robust accuracy is unreliable. " * (finding.unreliable and bool(result.columns)), finding.text
        )
    if adaptive and not adaptive.reliable:
        log.warning("The adaptive attack is unreliable: the ensemble, from which it starts, left doubt.")
    classes = inputs.model.card.classes or inputs.dataset.classes
    tables = evaluation_tables(result, classes if len(classes) == runtime.classes else (), detector, guarded, adaptive)
    return Outcome(metrics, tables, _unmet(result, gates) + _undetected_above(max_undetected_rate, metrics))


def _undetected_above(most: float | None, metrics: Mapping[str, float | None]) -> list[str]:
    if most is None:
        return []
    rates = [rate for key, rate in metrics.items() if key.startswith("undetected_rate") and rate is not None]
    if not rates:
        return ["no attack ran on a report image that the model gets right, so there is no undetected rate."]
    if max(rates) > most:
        return [f"the undetected rate is {max(rates):.2%}, above {most:.2%}."]
    return [] if metrics["reliable"] else ["the attacks, and so the undetected rate, are unreliable."]


def _listed(images: "Images", path: Path) -> "Images":
    import torch

    from traso.texts import read_text

    with blame_input(f"Cannot read indices from {path}", "Expected whole numbers: one a line, or a JSON list."):
        items = re.split(r"[\s,;]+", read_text(path).strip().strip("[]"))
        rows = torch.tensor([int(item) for item in items if item], dtype=torch.long)
    if not len(rows) or len(rows.unique()) < len(rows):
        raise InputError(f"{path} lists no rows, or some of them twice.")
    if len(missing := rows[~torch.isin(rows, images.index)]):
        raise InputError(
            f"{path} lists row {int(missing[0])}, which is not among the {len(images)} test images to be scored. "
            "Rows count from 0."
        )
    return images.at_rows(rows)


def _unmet(result: "Evaluation", gates: dict[str, float | None]) -> list[str]:
    unmet = []
    for kind, least in gates.items():
        if least is None:
            continue
        rate = result.robust_accuracy if kind == "robust" else result.clean_accuracy
        assert rate is not None  # a gate on it always has an attack
        if "one_answer" in result.findings:
            unmet.append(f"the {kind} accuracy means nothing: the model gives one answer for every image.")
        elif "near_chance" in result.findings:
            unmet.append(f"the {kind} accuracy means nothing: the model is right about as often as chance.")
        elif rate.count / rate.total < least:
            unmet.append(f"the {kind} accuracy is {rate}, below {least:.2%}.")
        elif kind == "robust" and not result.reliable:
            unmet.append("the robust accuracy is unreliable.")
    return unmet
