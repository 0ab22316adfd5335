"""`traso attack`."""

import logging
import math
from collections import Counter, deque
from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.cli.output.terminal import Table
from traso.errors import InputError, check_choice

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

log = logging.getLogger(__name__)


@step_command("attack", writes="adversarial", takes=("model", "data", "detector"), shared=True)
def attack(
    step: "Step",
    method: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help=f"{options.METHODS_HELP} By default pgd.", rich_help_panel=options.ATTACKS),
    ] = None,
    suite: options.Suite = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    restarts: options.Restarts = None,
    target: Annotated[
        str | None, Option(help="A class to reach, by name or index, or random.", rich_help_panel=options.ATTACKS)
    ] = None,
    param: options.Param = None,
    quantize: options.Quantize = False,
) -> Outcome | None:
    """Make and store adversarial examples of the test images.

    Example: traso attack --model model.h5 --data cifar10 --method pgd-20,cw --eps 8/255 --limit 1000
    """
    from traso.attacks.findings import explain
    from traso.attacks.methods import column_names
    from traso.attacks.verify import generate
    from traso.cli.framework.attack_plan import asks_for_adaptive, fingerprint, plan
    from traso.detect.detection import check_shape, detect
    from traso.detect.evaluation.performance import in_report
    from traso.rates import Rate
    from traso.store.kinds.adversarial import read_adversarial, write_adversarial

    settings = options.attack_settings(param, steps=steps, step_size=step_size, restarts=restarts)
    names, detector = options.words(method), None
    if asks_for_adaptive(names):
        detector = step.inputs.detector(required=True)
    elif step.inputs.resolver.is_named("detector"):
        raise InputError("Only --method adaptive uses --detector. Name that attack, or leave the detector out.")
    else:
        step.inputs.resolver.ignore("detector")
    budgets = step.inputs.budgets(options.numbers(eps), norm, quantize=quantize)
    attacks = plan(names, "pgd", suite, budgets, settings, _target(step, target), detector)
    if not attacks:
        raise InputError("Name an attack, such as --method pgd.")
    images = step.inputs.test_images().sample(step.limit, step.seed)
    step.name_run(", ".join(dict.fromkeys(one.name for one in attacks)))
    if detector:
        check_shape(detector, images)
    if not images.are_labelled:
        log.info("The images have no labels, so the attacks aim to change the model's own answers.")
    # The finished blocks are also kept apart until the end, so that a kill loses none.
    size = len(attacks) * len(images) * 4 * math.prod(images.shape)
    step.reserve(size, meanwhile=size)
    runtime, found = step.runtime(images), Counter[str]()
    metrics: dict[str, float | None] = {"n": len(images)}
    rows = []
    with step.journal(runtime, fingerprint(attacks), step.limit) as journal:
        for label, one in zip(column_names([(a.name, a.budget) for a in attacks]), attacks, strict=True):
            blocks = generate(
                runtime, images, one, seed=step.seed, findings=found, progress=step.progress, journal=journal
            )
            if not step.team.is_main_process:
                deque(blocks, 0)
                continue
            with step.output("adversarial", label=label if len(attacks) > 1 else "") as writer:
                success, distance = write_adversarial(writer, one, blocks, len(images))
            metrics[f"success_rate/{label}"] = success.value
            rows.append([one.name, one.budget, success, distance])
            if detector:
                made = step.outputs[-1]
                flagged = detect(runtime, detector, read_adversarial(made, step.inputs.model_artifact).images).flagged
                attempts = made.tensor("attempted") & in_report(images.keys, detector.seen_keys)
                undetected = Rate.of((made.tensor("success") & ~flagged)[attempts])
                metrics[f"undetected_rate/{label}"] = undetected.value
                rows[-1].append(undetected)
    if not step.team.is_main_process:
        return None
    for finding in explain(found, len(images)).values():
        log.warning(finding.text)
    header = ["attack", "budget", "success", "median distance", *["wrong and unflagged (report part)"] * bool(detector)]
    caption = "Success is out of the images that were classified correctly, with its 95% interval."
    return Outcome(metrics, [Table(f"Attacks on {len(images)} images", header, rows, caption)])


def _target(step: "Step", target: str | None) -> int | str | None:
    if target is None or target == "random":
        return target
    names = step.inputs.model.card.classes
    if target in names or not (target.isdecimal() and len(target) < 10):
        return names.index(check_choice(target, names, "target class"))
    return int(target)
