"""Getting the scores that thresholds come from, and running the model only for those that no detector has stored."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from traso.data.images import Images
from traso.data.splits import detector_part
from traso.detect.calibration.calibrator import Calibration, calibrate, checked_tail_count, distinct, fit
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.detectors.scorer import is_two_sided
from traso.errors import InputError
from traso.store import trust
from traso.store.hdf5.artifact import Artifact
from traso.store.hdf5.digest import to_json
from traso.store.kinds.detector import read_calibration

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

log = logging.getLogger(__name__)
_PAPER_TRANSFORM = "translate:1"


@dataclass(frozen=True)
class Request:
    method: str | None
    settings: Mapping[str, Any]
    fpr: float
    criterion: str
    images: Path | None  # to calibrate on, in place of the test split's part


def calibration_for(step: "Step", request: Request) -> tuple[Calibration, dict[str, Any]]:
    """Also settings to record. `asked` is a hash of all that decides the scores, by which a later run finds them."""
    inputs = step.inputs
    if given := _given_detector(step, request):
        return _from_detector(step, request, given), {key: given.settings.get(key) for key in ("seed", "limit")}
    method, settings = DetectionMethod.named(request.method or "dual"), dict(request.settings)
    has_data = request.images is None or _has_dataset(step)
    if not has_data and method.name in ("dual", "single") and "transform" not in settings:
        log.warning("With no --data to choose a transformation on, the paper's is used: %s.", _PAPER_TRANSFORM)
        settings["transform"] = _PAPER_TRANSFORM
    two_sided = is_two_sided(method.new(settings))
    if method.source:
        trust.remember(method.source)

    @cache
    def test_images() -> Images:
        if not has_data:
            raise InputError("This detector must first learn from other images. Give some with --data.")
        return inputs.test_images().sample(step.limit, step.seed)

    shape = test_images().shape if has_data else None
    held = (
        _own_images(step, request, shape) if request.images else distinct(detector_part(test_images(), "calibration"))
    )
    sets = inputs.sets() if has_data else []
    if request.criterion == "fpr":
        checked_tail_count(len(held), request.fpr, two_sided, request.images is not None)
    asked = _fingerprint(step, method, settings, request.criterion, held)
    # A user's detector may read files that have changed since.
    if not method.source and (stored := _stored_scores(step, asked)):
        return stored, {"asked": asked}

    def fit_part() -> Images:
        part = detector_part(test_images(), "fit")
        return part[~torch.isin(part.keys, held.keys)]

    runtime = step.runtime(test_images()) if has_data else step.runtime(held, labelled=False)
    fitting = Fitting(runtime, fit_part, sets, inputs.budgets([], None)[-1], step.seed, step.progress)
    fitted, outside = fit(method, fitting, settings, request.criterion), request.images is not None
    return calibrate(runtime, fitted, held, from_outside=outside, progress=step.progress), {"asked": asked}


def _fingerprint(
    step: "Step", method: DetectionMethod, settings: Mapping[str, Any], criterion: str, held: Images
) -> str:
    decided_by: list[Any] = [method.name, method.source and method.source.digest, settings, criterion]
    decided_by += [held.keys.tolist(), [artifact.digest for artifact in step.inputs.used], step.seed, step.limit]
    return hashlib.sha256(to_json([*decided_by, repr(step.options), step.versions]).encode()).hexdigest()


def _stored_scores(step: "Step", asked: str) -> Calibration | None:
    for earlier in step.store.newest_first("detector"):
        if earlier.settings.get("asked") == asked:
            with suppress(InputError):
                stored = read_calibration(earlier)
                log.info("Using the scores stored in %s.", earlier.name)
                return stored
    return None


def _has_dataset(step: "Step") -> bool:
    """A model may have been shipped without the data that it was trained on."""
    inputs = step.inputs
    return bool(inputs.resolver.given("dataset") or step.store.ancestor(inputs.model_artifact, "dataset"))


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
        if same and not (changes or step.limit):
            return step.inputs.detector_artifact()
    resolver.ignore("detector")
    return None


def _from_detector(step: "Step", request: Request, artifact: Artifact) -> Calibration:
    stored, inputs = read_calibration(artifact), step.inputs
    for dataset in inputs.resolver.given("dataset"):
        if [dataset.digest] != artifact.inputs.get("dataset"):
            raise InputError(f"{artifact.name} was made from other data. Leave --data out, or --detector.")
    step.inherited = {kind: artifact.inputs[kind] for kind in ("dataset", "adversarial") if kind in artifact.inputs}
    if request.criterion == "score" and not stored.fitted.fit_scores:
        raise InputError(f"{artifact.name} holds no scores of attacks. Name its --method in place of the detector.")
    if request.images is None:
        return stored
    held = _own_images(step, request, stored.shape)
    held = held[~torch.isin(held.keys, stored.fitted.keys)]
    checked_tail_count(len(held), request.fpr, is_two_sided(stored.fitted.scorer), all_given=True)
    return calibrate(step.runtime(held, labelled=False), stored.fitted, held, from_outside=True, progress=step.progress)


def _own_images(step: "Step", request: Request, shape: tuple[int, ...] | None) -> Images:
    """A model is surer of the images that it was trained on, which would void the guarantee."""
    assert request.images
    return distinct(step.inputs.unseen(step.inputs.image_files(request.images, shape)))
