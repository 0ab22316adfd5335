"""The `detector` artifact: the fitted method, and the scores that its thresholds come from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from traso.detect.calibration.calibrator import Calibration
from traso.detect.calibration.thresholds import Thresholds
from traso.detect.detector import Detector, Fitted
from traso.detect.detectors.fused_stored import StoredFused
from traso.detect.detectors.methods import OF_ONE_TRANSFORM, DetectionMethod
from traso.detect.detectors.scorer import restore, split_state
from traso.errors import InputError, blame_input
from traso.store import trust
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, require
from traso.store.hdf5.schema import Count, Digest, Number, Pair, Schema, Shape
from traso.store.kinds.examinations import encode_examination, examination_in


class _State(Schema):
    layers: list[str] = []


class _Settings(Schema):
    method: str
    transform: str = ""
    source: Digest | None = None
    neighbours: dict[str, Digest] = {}
    state: _State = _State.model_construct()
    lower_count: Count
    upper_count: Annotated[Count, Field(gt=0)]
    cuts: Annotated[list[Number], Pair] | None = None
    shape: Shape
    fitted_on: list[str] = []


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from {"calibration/distance": "float64 n", "calibration/source_index": "int n"}.items()
    yield from {"calibration/keys": "?int n", "fit/keys": "?int _", "fit/sets": "?text _"}.items()
    yield "calibration/kept_out", "?int _"
    yield from ((name, "float64 varied") for name in arrays if name.startswith("varied/"))
    yield from ((f"fit/distance/{n}", "float64 _") for n in range(len(arrays.get("fit/sets", ()))))
    most = len(arrays["calibration/distance"]) + bool(settings.get("cuts"))
    require(max(settings["lower_count"], settings["upper_count"]) <= most, "lower_count or upper_count")


def write_detector(writer: Writer, calibration: Calibration, thresholds: Thresholds) -> None:
    fitted = calibration.fitted
    method, (plain, arrays) = fitted.method, split_state(vars(fitted.scorer))
    writer.put_all("calibration/", {"distance": calibration.scores, "source_index": calibration.source_index})
    if len(calibration.seen_keys):
        writer.put("calibration/keys", calibration.seen_keys)
    if len(calibration.kept_out):
        writer.put("calibration/kept_out", calibration.kept_out)
    writer.put_all("varied/", calibration.varied)
    if fitted.fit_scores:
        writer.put_texts("fit/sets", list(fitted.fit_scores))
        writer.put_all("fit/distance/", {str(n): scores for n, scores in enumerate(fitted.fit_scores.values())})
    if len(fitted.keys):
        writer.put("fit/keys", fitted.keys)
    writer.put_all("state/", arrays)
    if calibration.examination:
        writer.provenance["examination"] = encode_examination(calibration.examination)
    if method.name in OF_ONE_TRANSFORM:
        # Their one fitted value has a setting of its own.
        writer.settings["transform"] = plain.pop("transform")
    writer.settings |= {"method": method.name, "source": method.source and method.source.digest, "state": plain}
    if method.source and (neighbours := method.source.neighbour_digests()):
        writer.settings["neighbours"] = neighbours
    writer.settings |= {key: getattr(thresholds, key) for key in ("lower_count", "upper_count", "cuts")}
    writer.settings |= {"shape": calibration.shape, "fitted_on": fitted.attacks}
    writer.results |= {"fpr_bound": thresholds.fpr_bound, "n_calibration": len(thresholds.reference)}
    if thresholds.lower_count or method.name in OF_ONE_TRANSFORM:
        writer.results["lower"] = thresholds.lower if thresholds.lower_count else 0.0
    writer.results["upper"] = thresholds.upper


def read_calibration(artifact: Artifact, recall: trust.Recall = trust.recall) -> Calibration:
    # The arrays first: reading them checks the digest, and with it the settings.
    held, settings = artifact.group("calibration/"), artifact.settings
    with blame_input(f"{artifact.path} is no whole detector"):
        name, needed = settings["method"], needed_file(artifact)
        method = DetectionMethod(name, needed and next(recall(*needed)))
        plain = settings.get("state", {}) | ({"transform": settings["transform"]} if name in OF_ONE_TRANSFORM else {})
        arrays = artifact.group("state/")
        blank = StoredFused() if name == "fused" and "zero" in arrays else method.new()
        scorer, attacks = restore(blank, plain, arrays), settings.get("fitted_on", ())
        fitted = Fitted(method, scorer, artifact.keys("fit/keys"), attacks, read_fit_scores(artifact))
        shape, seen = tuple(settings["shape"]), artifact.keys("calibration/keys")
        found = Calibration(fitted, held["source_index"], held["distance"], shape, seen, examination_in(artifact))
        return replace(found, kept_out=artifact.keys("calibration/kept_out"), varied=artifact.group("varied/"))


def read_seen_keys(artifact: Artifact) -> Tensor:
    """Return the keys of the images that no figure of this detector may be reported on."""
    return torch.cat([artifact.keys("calibration/keys"), artifact.keys("calibration/kept_out")])


def read_fit_scores(artifact: Artifact) -> dict[str, Tensor]:
    return {family: artifact.tensor(f"fit/distance/{n}") for n, family in enumerate(artifact.texts("fit/sets"))}


def read_detector(artifact: Artifact, recall: trust.Recall = trust.recall) -> Detector:
    return read_calibration(artifact, recall).with_thresholds(read_thresholds(artifact))


def read_thresholds(artifact: Artifact) -> Thresholds:
    settings, scores = artifact.settings, artifact.tensor("calibration/distance")
    thresholds, cuts = Thresholds.of(scores, settings["lower_count"], settings["upper_count"]), settings.get("cuts")
    thresholds = replace(thresholds, cuts=cuts and tuple(cuts), varied=artifact.group("varied/"))
    if not thresholds.lower < thresholds.upper:
        raise InputError(f"{artifact.path} is no whole detector: its thresholds are out of order.")
    return thresholds


def needed_file(artifact: Artifact) -> trust.Needed | None:
    settings = artifact.settings
    return trust.needed(settings.get("source"), settings["method"], settings.get("neighbours", {}))


def check_guards(detector: Artifact, model: Artifact) -> None:
    if detector.inputs["model"] != [model.digest]:
        raise InputError(f"{detector.name} guards another model than {model.name}. Calibrate a detector for this one.")


KIND = Kind(
    _layout,
    _Settings,
    required_inputs=("model",),
    outdated_by=("model",),
    tied_to="model",  # a detector can serve other data, but no other model
    summary=("method", "transform", "fpr_bound"),
    has_figures=lambda artifact: True,
)
