"""The steps of detection, on any `nn.Module` that takes raw pixels in [0, 1]."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from traso.api import Names, Sizes, budgets_for, labelled, listed, one_budget, paired
from traso.attacks.methods import plan_attacks
from traso.callbacks import Progress, no_progress
from traso.data.loaders import Source, as_images
from traso.data.splits import detector_part
from traso.detect.calibration import calibrator as calibration
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.detectors.scorer import is_two_sided
from traso.detect.evaluation import sweep as sweeping
from traso.detect.evaluation.guarded import GuardedEvaluation, evaluate_guarded
from traso.detect.guard import Guard
from traso.runtime import RuntimeOptions
from traso.runtime.isolation import isolated


@isolated()
def calibrate(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    *,
    method: str = "dual",
    fpr: float = 0.05,
    criterion: str = "fpr",
    eps: float | None = None,
    norm: str | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Guard:
    """A guard, from images that the model was not trained on. Half of them are left for `evaluate_guard`."""
    data, named = as_images(images, labels), DetectionMethod.named(method)
    held = calibration.distinct(detector_part(data, "calibration"))
    if criterion == "fpr":
        calibration.checked_tail_count(len(held), fpr, is_two_sided(named.new(settings)))
    runtime, budget = paired(model, data, options), one_budget(model, eps, norm)
    fitting = Fitting(runtime, lambda: detector_part(data, "fit"), (), budget, seed, progress)
    fitted = calibration.fit(named, fitting, settings, criterion)
    return Guard(model, calibration.calibrate(runtime, fitted, held, progress=progress).detector(fpr, criterion))


@isolated()
def evaluate_guard(
    guard: Guard,
    images: Source,
    labels: Tensor | None = None,
    attacks: Names = "ensemble",
    *,
    eps: Sizes = None,
    norm: str | None = None,
    quantize: bool = False,
    adaptive_limit: int | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> GuardedEvaluation:
    """As `evaluate`, with the detector's figures and the attack that knows it."""
    budgets, data = budgets_for(guard.model, eps, norm, quantize=quantize), labelled(images, labels)
    planned = plan_attacks(listed(attacks), budgets, settings)
    runtime = paired(guard.model, data, options, guard.detector.reading_of(guard.model))
    how: dict[str, Any] = {"seed": seed, "progress": progress}
    return evaluate_guarded(runtime, guard.detector, data, planned, budgets, (), adaptive_limit, **how)


@isolated()
def sweep(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    transforms: Sequence[str] | str = (),
    *,
    examples: int = 50,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
) -> dict[str, sweeping.Distances]:
    """Each transformation against the detection paper's sixteen attacks."""
    data, parsed = as_images(images, labels), sweeping.parse_sweep(listed(transforms))
    found = sweeping.sweep(paired(model, data, options), parsed, data, (), examples, seed, progress)
    return {str(transform): distances for transform, distances in found.items()}
