"""The steps of detection, on any model that takes raw pixels in [0, 1]."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from traso.api import AnyModel, Attacks, Norm, Results, Sizes, as_budgets, as_model, as_sets, listed
from traso.callbacks import Progress, no_progress
from traso.data.loaders import Source, as_images
from traso.detect.calibration import step as calibrating
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.evaluation import sweep as sweeping
from traso.detect.evaluation.guarded import GuardedEvaluation, evaluate_guarded
from traso.detect.guard import Guard
from traso.runtime import RuntimeOptions
from traso.runtime.isolation import isolated
from traso.steps.context import Context
from traso.steps.evaluate import EvaluationRequest


@isolated()
def calibrate(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    *,
    method: Any = "dual",
    fpr: float = 0.05,
    criterion: str = "fpr",
    eps: float | str | None = None,
    norm: Norm = None,
    adversarial: Results = (),
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Guard:
    """Make a guard, from images that the model was not trained on. Half of them are left for `evaluate_guard`.

    Args:
        model, images, labels, seed, options, progress: As for `evaluate`. Labels are optional.
        method, **settings: The detector, and its settings, such as `transform`, `layers` and `variation`.
        fpr: The false-positive rate to guarantee.
        criterion: "fpr", or "score" for the paper's rule, which finds its own rate.
        adversarial: Results of `attack` on these images, for the detector to learn from.
        eps, norm: The budget of the examples that it makes itself. By default the model's.
    """
    model = as_model(model)
    data, budget = as_images(images, labels), as_budgets(eps, norm).one(model)
    calibration = calibrating.calibrate(
        model, data, DetectionMethod.named(method), settings, Context(seed, options, progress),
        budget=budget, fpr=fpr, criterion=criterion, sets=as_sets(adversarial, model, data),
    )  # fmt: skip
    return Guard(model, calibration.detector(fpr, criterion))


@isolated()
def evaluate_guard(
    guard: Guard,
    images: Source,
    labels: Tensor | None = None,
    attacks: Attacks = None,
    *,
    eps: Sizes = None,
    norm: Norm = None,
    suite: str | None = None,
    adversarial: Results = (),
    quantize: bool = False,
    access: str | None = None,
    adaptive_limit: int | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> GuardedEvaluation:
    """Evaluate a guard's model and its detector, also under the attack that knows both.

    Args:
        guard: From `calibrate` or `load_guard`.
        adaptive_limit: The report images for that attack. By default from 20 to 100, by the model's size.
        images, labels, attacks, eps, norm, suite, adversarial: As for `evaluate`.
        quantize, access, seed, options, progress: Likewise.
    """
    data, budgets = as_images(images, labels), as_budgets(eps, norm, quantize)
    sets = as_sets(adversarial, guard.model, data)
    request = EvaluationRequest(listed(attacks), budgets, settings, suite, access=access, sets=sets)
    context = Context(seed, options, progress)
    return evaluate_guarded(guard.model, guard.detector, data, request, context, adaptive_limit)


@isolated()
def sweep(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    transforms: Sequence[str] | str = (),
    *,
    examples: int = 50,
    adversarial: Results = (),
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
) -> dict[str, sweeping.Distances]:
    """Compare transformations against each family of attacks, by ROC curve and AUC.

    Args:
        model, images, labels, seed, options, progress: As for `evaluate`. Labels are optional.
        transforms: Such as "flip" or "translate:1..7". By default the paper's.
        adversarial: Results of `attack` on these images. By default the paper's sixteen attacks are run.
        examples: The images for each of those.
    """
    model, data, parsed = as_model(model), as_images(images, labels), sweeping.parse_sweep(listed(transforms) or ())
    sets = as_sets(adversarial, model, data)
    found = sweeping.sweep(model, data, parsed, sets, examples, Context(seed, options, progress))
    return {str(transform): distances for transform, distances in found.items()}
