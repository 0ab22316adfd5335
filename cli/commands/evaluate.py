"""`traso evaluate`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.errors import InputError, blame_input

if TYPE_CHECKING:
    from torch import Tensor


_ATTACK = f"{options.METHODS_HELP} By default ensemble; none runs no attack."
_CORRUPTIONS = "Measure accuracy under noise, blur, weather and compression. Alone, it runs no attack."
_MAX_DROP = "A fraction by which clean and robust accuracy may each be below the baseline's, beyond noise."


@step_command("evaluate", writes="evaluation", takes=("model", "data", "adversarial", "detector"), shared=True)
def command(
    step: Step,
    attack: Annotated[list[str] | None, option(_ATTACK, options.ATTACKS, "NAMES")] = None,
    suite: options.Suite = None,
    eps: options.Eps = None,
    norm: options.Norm = None,
    threat: options.Threat = None,
    curve: Annotated[
        bool, option("Also find accuracy at every ε, in the norm.", options.ATTACKS, name="--curve")
    ] = False,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    restarts: options.Restarts = None,
    param: options.Param = None,
    quantize: options.Quantize = False,
    access: options.Access = None,
    queries: options.Queries = None,
    corruptions: Annotated[bool, option(_CORRUPTIONS, options.ATTACKS, name="--corruptions")] = False,
    all_severities: Annotated[
        bool,
        option("--corruptions at all five severities, not a random one.", options.ATTACKS, name="--all-severities"),
    ] = False,
    first: options.First = None,
    indices: Annotated[
        Path | None, option("Score these rows of the test split, from 0.", options.INPUTS, "FILE")
    ] = None,
    baseline: Annotated[
        str | None, option("A model or an evaluation to compare with, image by image.", options.INPUTS, "ARTIFACT")
    ] = None,
    max_drop: Annotated[float | None, number_option(_MAX_DROP, options.GATES)] = None,
    min_robust_accuracy: Annotated[float | None, number_option("A fraction.", options.GATES)] = None,
    min_clean_accuracy: Annotated[float | None, number_option("A fraction.", options.GATES)] = None,
    min_corruption_accuracy: Annotated[
        float | None, number_option("A fraction. It implies --corruptions.", options.GATES)
    ] = None,
    max_undetected_rate: Annotated[
        float | None, number_option("A fraction. The adaptive attack counts.", options.GATES)
    ] = None,
    adaptive_limit: Annotated[
        int | None, option("Report images for the attack that knows the detector.", options.ATTACKS, min=0)
    ] = None,
) -> Outcome | None:
    """Measure clean and robust accuracy, and a detector if one is given.

    Example: traso evaluate --model model.h5 --data cifar10 --eps 8/255 --min-robust-accuracy 0.4
    """
    from traso.cli.framework.baseline import StoredBaseline
    from traso.cli.output.evaluation_tables import evaluation_tables
    from traso.detect.evaluation.guarded import evaluate_guarded
    from traso.evaluation.gates import Gates
    from traso.steps.evaluate import EvaluationRequest, evaluate
    from traso.store.kinds.evaluation import write_evaluation

    inputs = step.inputs
    gates = Gates(
        min_clean_accuracy,
        min_robust_accuracy,
        max_undetected_rate,
        max_drop=max_drop,
        min_corruption_accuracy=min_corruption_accuracy,
    )
    settings = options.attack_settings(param, steps=steps, step_size=step_size, restarts=restarts, queries=queries)
    asks_adaptive = adaptive_limit and "adaptive_limit" not in step.asked.from_file
    if (max_undetected_rate is not None or asks_adaptive) and not inputs.resolver.given("detector"):
        raise InputError("--max-undetected-rate and --adaptive-limit need a detector. Give one with --detector.")
    detector = inputs.detector() if inputs.resolver.given("detector") else None
    stored = StoredBaseline(step, baseline) if baseline is not None else None
    model, dataset = inputs.model, inputs.dataset
    names, budgets = options.words(attack) or None, step.asked.budgets
    rows = _read_rows(indices) if indices else None
    sets, other = inputs.sets(), stored.load() if stored else None
    request = EvaluationRequest(
        names, budgets, settings, suite, first=first, sets=sets, gates=gates, curve=curve, rows=rows, baseline=other
    )
    request = replace(request, access=access, corruptions="all" if all_severities else corruptions)
    if detector:
        both = evaluate_guarded(model, detector, dataset, request, step, adaptive_limit)
        result, guarded, adaptive, metrics = both.model, both.detector, both.adaptive, both.metrics()
    else:
        result = evaluate(model, dataset, request, step)
        guarded, adaptive, metrics = None, None, result.metrics()
    if not step.team.is_main_process:
        return None
    if stored and stored.evaluation:
        inputs.use(stored.evaluation)
    with step.output("evaluation") as writer:
        writer.provenance |= {"baseline": stored.named.digest} if stored else {}
        write_evaluation(writer, result, metrics, adaptive)
    # The data's names are those of the outputs only if it has a class for each.
    reading = detector.reading_of(model) if detector and not model.card.reading else model.card.reading
    classes = model.card.classes or (dataset.classes if reading and len(dataset.classes) == reading.classes else ())
    tables = evaluation_tables(result, classes, detector, guarded, adaptive)
    unmet, undecided = gates.unmet_by_evaluation(result, metrics), gates.undecided_by_evaluation(result)
    return Outcome(metrics, tables, list(unmet), list(undecided))


def _read_rows(path: Path) -> Tensor:
    import torch

    from traso.texts import read_text

    with blame_input(f"Cannot read indices from {path}", "Expected whole numbers: one a line, or a JSON list."):
        items = re.split(r"[\s,;]+", read_text(path).strip().strip("[]"))
        rows = torch.tensor([int(item) for item in items if item], dtype=torch.long)
    if not len(rows) or len(rows.unique()) < len(rows):
        raise InputError(f"{path} lists no rows, or some of them twice.")
    return rows
