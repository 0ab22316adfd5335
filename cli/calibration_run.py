"""Getting the scores that thresholds come from, and running the model only for those that no detector has stored."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from traso import __version__
from traso.data.images import Images
from traso.data.splits import detector_part
from traso.detect.calibration import Calibration, calibrate, checked_tail_count, distinct, fit, fit_scores
from traso.detect.fitting import Fitting
from traso.detect.scorers.methods import Method
from traso.detect.scorers.scorer import is_two_sided
from traso.errors import InputError
from traso.store import trust
from traso.store.artifact import Artifact
from traso.store.detector import read_calibration
from traso.store.digest import to_json

if TYPE_CHECKING:
    from traso.cli.step import Step

log = logging.getLogger(__name__)
_PAPER_TRANSFORM = "translate:1"


@dataclass(frozen=True)
class Request:
    method: str | None
    settings: Mapping[str, Any]
    fpr: float
    criterion: str
    images: Path | None  # to calibrate on, in place of the test split's part


def calibration_for(step: "Step", request: Request) -> tuple[Calibration, str | None]:
    """Also a hash of all that decides its scores, by which a later run finds them."""
    inputs = step.inputs
    if given := _given_detector(step, request):
        return _from_detector(step, request, given), None
    method, settings = Method.named(request.method or "dual"), dict(request.settings)
    has_data = request.images is None or inputs.resolver.inherited("dataset") is not None
    if not has_data and method.name in ("dual", "single") and "transform" not in settings:
        log.warning("With no --data to choose a transformation on, the paper's is used: %s.", _PAPER_TRANSFORM)
        settings["transform"] = _PAPER_TRANSFORM
    two_sided = is_two_sided(method.new(settings))
    if method.source:
        trust.remember(method.source)

    @cache
    def test_images() -> Images:
        if not has_data:
            raise InputError("This detector must first learn from labelled images. Give some with --data.")
        return inputs.test_images().sample(step.limit, step.seed)

    shape = tuple(test_images()[:1].read().shape[1:]) if has_data else None
    held = (
        _own_images(step, request, shape) if request.images else distinct(detector_part(test_images(), "calibration"))
    )
    sets = inputs.sets() if has_data else []
    if request.criterion == "fpr":
        checked_tail_count(len(held), request.fpr, two_sided, request.images is not None)
    decided_by: list[Any] = [method.name, method.source and method.source.digest, settings, request.criterion, held.keys.tolist()]
    decided_by += [[a.digest for a in inputs.used], step.seed, step.limit, repr(step.options), __version__]
    asked = hashlib.sha256(to_json(decided_by).encode()).hexdigest()
    for earlier in step.store.newest_first("detector"):
        if earlier.settings.get("asked") == asked:
            log.info("Using the scores stored in %s.", earlier.name)
            return read_calibration(earlier), asked

    def fit_part() -> Images:
        part = detector_part(test_images(), "fit")
        return part[~torch.isin(part.keys, held.keys)]

    runtime = step.runtime(test_images()) if has_data else step.runtime(held, labelled=False)
    fitting = Fitting(runtime, fit_part, sets, inputs.budgets([], None, sets)[-1], step.seed, step.progress)
    fitted = fit(method, fitting, settings)
    on_fit_part, outside = fit_scores(fitted, fitting, request.criterion), request.images is not None
    return calibrate(runtime, fitted, held, on_fit_part, from_outside=outside, progress=step.progress), asked


def _given_detector(step: "Step", request: Request) -> Artifact | None:
    """One that is named; or one in the pipe, unless something about the method or its inputs is to change."""
    resolver, changes = step.inputs.resolver, request.method or request.settings
    if resolver.is_named("detector"):
        if changes or step.limit or resolver.is_named("adversarial"):
            raise InputError(
                "--detector keeps its method. Give only --fpr, --criterion or --calibration-images with it."
            )
        return step.inputs.detector_artifact()
    for piped in resolver.given("detector")[-1:]:
        now = {kind: [a.digest for a in resolver.given(kind)] for kind in ("model", "dataset", "adversarial")}
        same = all(piped.inputs.get(kind, []) == digests for kind, digests in now.items())
        if same and not (changes or step.limit) and (request.criterion == "fpr" or "fit/sets" in piped.arrays):
            return step.inputs.detector_artifact()
    resolver.ignore("detector")
    return None


def _from_detector(step: "Step", request: Request, artifact: Artifact) -> Calibration:
    stored, inputs = read_calibration(artifact), step.inputs
    dataset = inputs.resolver.inherited("dataset") if "dataset" in artifact.inputs else None
    if inputs.resolver.is_named("dataset") and [inputs.dataset_artifact.digest] != artifact.inputs.get("dataset"):
        raise InputError(f"{artifact.name} was made from other data. Leave --data out, or --detector.")
    if dataset:
        inputs.use(dataset)
    if request.criterion == "score" and not stored.fit_scores:
        raise InputError(f"{artifact.name} holds no scores of attacks. Leave --detector out, and name its --method.")
    if request.images is None:
        return stored
    held = _own_images(step, request, stored.shape)
    if dataset:
        held = held[~torch.isin(held.keys, detector_part(inputs.test_images(), "fit").keys)]
    checked_tail_count(len(held), request.fpr, is_two_sided(stored.fitted.scorer), all_given=True)
    runtime = step.runtime(held, labelled=False)
    return calibrate(runtime, stored.fitted, held, stored.fit_scores, from_outside=True, progress=step.progress)


def _own_images(step: "Step", request: Request, shape: tuple[int, ...] | None) -> Images:
    """A model is surer of the images that it was trained on, which would void the guarantee."""
    assert request.images
    return distinct(step.inputs.unseen(step.inputs.image_files(request.images, shape)[0]))
