"""`traso evaluate`."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.errors import InputError, blame_input

if TYPE_CHECKING:
    from traso.cli.step import Step
    from traso.data.images import Images
    from traso.evaluation.result import Evaluation

log = logging.getLogger(__name__)
_GATES = "Gates (exit status 3)"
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
    min_robust_accuracy: Annotated[float | None, options.number_option("A fraction.", _GATES)] = None,
    min_clean_accuracy: Annotated[float | None, options.number_option("A fraction.", _GATES)] = None,
) -> Outcome | None:
    """Measure clean and robust accuracy, and a detector if one is given.

    Example: traso evaluate --model model.h5 --data cifar10 --eps 8/255 --min-robust-accuracy 0.4
    """
    from traso.cli.attack_plan import fingerprint, plan
    from traso.cli.evaluation_tables import evaluation_tables
    from traso.detect.detection import check_shape
    from traso.detect.distance import measure
    from traso.detect.performance import performance
    from traso.evaluation import run
    from traso.store.evaluation import write_evaluation

    gates = {"clean": min_clean_accuracy, "robust": min_robust_accuracy}
    for kind, least in gates.items():
        if least is not None and not 0 <= least <= 1:
            raise InputError(f"--min-{kind}-accuracy is a fraction from 0 to 1, such as 0.45; got {least:g}.")
    settings = options.attack_settings(param, steps=steps, step_size=step_size, restarts=restarts)
    inputs = step.inputs
    detector, images, sets = inputs.detector(required=False), inputs.test_images(), inputs.sets()
    budgets = inputs.budgets(options.numbers(eps), norm, sets, quantize=quantize)
    attacks = plan(options.words(attack), "ensemble", suite, budgets, settings)
    if suite and not eps:
        own = {one.budget for one in attacks if one.budget.bounded}
        budgets = sorted(own, key=lambda budget: (budget.norm != "linf", budget.eps))
    if min_robust_accuracy is not None and not attacks and not sets:
        raise InputError("--min-robust-accuracy needs an attack. Leave --attack none out.")
    images = run.shared_images(images, sets)
    images = (_listed(images, indices) if indices else images).sample(step.limit, step.seed)
    if detector:
        check_shape(detector, images)
    runtime = step.runtime(images)
    scorer = partial(measure, runtime, detector.transform) if detector else None
    with step.journal(runtime, fingerprint(attacks), repr(budgets), images.index.tolist()) as journal:
        result = run.evaluate(
            runtime,
            images,
            attacks,
            budgets,
            sets,
            scorer=scorer,
            seed=step.seed,
            progress=step.progress,
            journal=journal,
        )
        if not step.team.leads:
            return None
        guarded = performance(result, detector.thresholds) if detector else None
        metrics = result.metrics() | (guarded.metrics() if guarded else {})
        with step.output("evaluation") as writer:
            write_evaluation(writer, result, attacks, metrics)
    for finding in result.findings.values():
        log.warning("%s%s", "The robust accuracy is unreliable. " * finding.unreliable, finding.text)
    classes = inputs.model.card.classes or inputs.dataset.classes
    names = classes if len(classes) == runtime.classes else ()
    return Outcome(metrics, evaluation_tables(result, names, detector, guarded), _unmet(result, gates))


def _listed(images: "Images", path: Path) -> "Images":
    import torch

    with blame_input(f"Cannot read indices from {path}", "Expected whole numbers: one a line, or a JSON list."):
        items = re.split(r"[\s,;]+", path.read_text(encoding="utf-8-sig").strip().strip("[]"))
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
        if "one_answer" in result.findings:
            unmet.append(f"the {kind} accuracy means nothing: the model gives one answer for every image.")
        elif rate.count / rate.total < least:
            unmet.append(f"the {kind} accuracy is {rate}, below {least:.2%}.")
        elif kind == "robust" and not result.reliable:
            unmet.append("the robust accuracy is unreliable.")
    return unmet
