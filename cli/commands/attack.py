"""`traso attack`."""

from typing import Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.cli.output.terminal import Table
from traso.errors import InputError


@step_command("attack", writes="adversarial", takes=("model", "data", "detector"), shared=True)
def command(
    step: Step,
    method: Annotated[
        list[str] | None, option(f"{options.METHODS_HELP} By default pgd.", options.ATTACKS, "NAMES")
    ] = None,
    suite: options.Suite = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    threat: options.Threat = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    restarts: options.Restarts = None,
    target: Annotated[
        str | None, option("A class to reach, by name or index; random; or column.", options.ATTACKS)
    ] = None,
    param: options.Param = None,
    quantize: options.Quantize = False,
    access: options.Access = None,
    queries: options.Queries = None,
    first: options.First = None,
) -> Outcome | None:
    """Make and store adversarial examples of the test images.

    Example: traso attack --model model.h5 --data cifar10 --method pgd-20,cw --eps 8/255 --limit 1000
    """
    from traso.cli.output.query_tables import with_queries
    from traso.detect.evaluation.guarded import attack_guarded, undetected_rate
    from traso.steps.attack import attack
    from traso.steps.request import AttackRequest
    from traso.store.kinds.adversarial import query_metrics, read_adversarial, write_adversarial

    inputs, budgets = step.inputs, step.asked.budgets
    settings = options.attack_settings(param, steps=steps, step_size=step_size, restarts=restarts, queries=queries)
    request = AttackRequest(options.words(method) or None, budgets, settings, suite, target, first=first, access=access)
    header = ["attack", "budget", "success", "median distance"]
    detector = inputs.detector() if request.names_adaptive else None
    if detector:
        streams = attack_guarded(inputs.model, detector, inputs.dataset, request, step)
        header.append("wrong and unflagged (report part)")
    elif inputs.resolver.is_named("detector"):
        raise InputError("Only --method adaptive uses --detector. Name that attack, or leave the detector out.")
    else:
        inputs.resolver.ignore("detector")
        streams = attack(inputs.model, inputs.dataset, request, step)
    metrics: dict[str, float | None] = {}
    rows, medians = [], []
    for stream in streams:
        with step.output("adversarial", label="" if stream.is_only else stream.label) as writer:
            success, distance = write_adversarial(writer, stream.attack, stream.blocks, len(stream.images))
        metrics |= {"n": len(stream.images), f"success_rate/{stream.label}": success.value}
        metrics |= query_metrics(step.outputs[-1], stream.label, stream.is_only)
        medians.append(metrics.get(f"median_queries/{stream.label}"))
        rows.append([stream.attack.name, stream.attack.budget, success, distance])
        if detector:
            made = step.outputs[-1]
            examples = read_adversarial(made, inputs.model_artifact).images
            rate = undetected_rate(stream.runtime, detector, examples, made.tensor("success"), made.tensor("attempted"))
            metrics[f"undetected_rate/{stream.label}"] = rate.value
            rows[-1].append(rate)
    if not step.team.is_main_process:
        return None
    caption = "Success is out of the images that were classified correctly, with its 95% interval."
    table = Table(f"Attacks on {metrics['n']} images", header, rows, caption)
    return Outcome(metrics, [with_queries(table, medians, stream.attack.budget.attacker)])
