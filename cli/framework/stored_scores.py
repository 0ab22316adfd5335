"""Finds calibration scores that a detector has stored, so that a new rate runs no model."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from traso.cli.framework.step import Step
from traso.data.images import Images
from traso.detect.calibration.calibrator import Calibration
from traso.detect.detectors.methods import DetectionMethod
from traso.errors import InputError
from traso.store.hdf5 import Artifact
from traso.store.hdf5.digest import to_json
from traso.store.kinds.detector import read_calibration

log = logging.getLogger(__name__)


class StoredScores:
    """Looks for a detector by `asked`, a hash of all that decides its scores, which the new one records in turn."""

    def __init__(self, step: Step, method: DetectionMethod, *choices: object) -> None:
        self._step, self._method, self._choices = step, method, choices

    def __call__(self, settings: Mapping[str, Any], held: Images) -> Calibration | None:
        step, source = self._step, self._method.source
        decided_by = [self._method.name, source and source.digest, settings, *self._choices, held.keys.tolist()]
        decided_by += [[artifact.digest for artifact in step.inputs.used], step.seed, step.limit]
        self.asked = hashlib.sha256(to_json([*decided_by, repr(step.options), step.versions]).encode()).hexdigest()
        if source:
            # A user's detector may read files that have changed since.
            return None
        for earlier in step.store.newest_first("detector"):
            if earlier.settings.get("asked") == self.asked:
                with suppress(InputError):
                    stored = read_calibration(earlier)
                    log.info("Using the scores stored in %s.", earlier.name)
                    return stored
        return None


def given_detector(step: Step, *, changes: bool) -> Artifact | None:
    """Return the detector that is named; or the one in the pipe, unless its method `changes` or its inputs do."""
    resolver, changes = step.inputs.resolver, changes or bool(step.limit)
    if not resolver.is_named("detector"):
        piped = resolver.given("detector")
        kinds = ("model", "dataset", "adversarial")
        if not piped or changes or any(piped[-1].inputs.get(k, []) != _digests(step, k) for k in kinds):
            resolver.ignore("detector")
            return None
    elif changes or resolver.is_named("adversarial"):
        raise InputError("--detector keeps its method. Give only --fpr, --criterion or --calibration-images with it.")
    artifact = step.inputs.detector_artifact()
    if _digests(step, "dataset") not in ([], artifact.inputs.get("dataset")):
        raise InputError(f"{artifact.name} was made from other data. Leave --data out, or --detector.")
    step.inherited = {kind: artifact.inputs[kind] for kind in ("dataset", "adversarial") if kind in artifact.inputs}
    return artifact


def _digests(step: Step, kind: str) -> list[str]:
    return [artifact.digest for artifact in step.inputs.resolver.given(kind)]
