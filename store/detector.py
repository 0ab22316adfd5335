"""The `detector` artifact: the fitted method, and the scores that its thresholds come from."""

import torch

from traso.detect.calibration import Calibration
from traso.detect.detector import Detector, Fitted
from traso.detect.scorers.methods import Method
from traso.detect.scorers.scorer import restore, split_state
from traso.detect.thresholds import Thresholds
from traso.store import trust
from traso.store.artifact import Artifact
from traso.store.writer import Writer

# Their one fitted value has a setting of its own.
_OF_ONE_TRANSFORM = ("dual", "single")


def write_detector(writer: Writer, calibration: Calibration, thresholds: Thresholds) -> None:
    method, (plain, arrays) = calibration.fitted.method, split_state(vars(calibration.fitted.scorer))
    writer.put_all("calibration/", {"distance": calibration.scores, "source_index": calibration.source_index})
    if len(calibration.seen_keys):
        writer.put("calibration/keys", calibration.seen_keys)
    if calibration.fit_scores:
        writer.put_texts("fit/sets", list(calibration.fit_scores))
        writer.put_all("fit/distance/", {str(n): scores for n, scores in enumerate(calibration.fit_scores.values())})
    writer.put_all("state/", arrays)
    if method.name in _OF_ONE_TRANSFORM:
        writer.settings["transform"] = plain.pop("transform")
    writer.settings |= {"method": method.name, "source": method.source and method.source.digest, "state": plain}
    writer.settings |= {key: getattr(thresholds, key) for key in ("lower_count", "upper_count", "cuts")}
    writer.settings["shape"] = calibration.shape
    writer.results |= {"fpr_bound": thresholds.fpr_bound, "n_calibration": len(thresholds.reference)}
    if thresholds.lower_count or method.name in _OF_ONE_TRANSFORM:
        writer.results["lower"] = thresholds.lower if thresholds.lower_count else 0.0
    writer.results["upper"] = thresholds.upper


def read_calibration(artifact: Artifact) -> Calibration:
    # The arrays first: reading them checks the digest, and with it the settings.
    arrays, settings = artifact.group("calibration/"), artifact.settings
    name, source = settings["method"], settings.get("source")
    method = Method(name, trust.recall(source, name.rpartition(":")[0]) if source else None)
    plain = settings.get("state", {}) | ({"transform": settings["transform"]} if name in _OF_ONE_TRANSFORM else {})
    fitted = Fitted(method, restore(method.new(), plain, artifact.group("state/")))
    names = artifact.texts("fit/sets") if "fit/sets" in artifact.arrays else []
    fit_scores = {name: artifact.tensor(f"fit/distance/{number}") for number, name in enumerate(names)}
    seen = arrays.get("keys", torch.zeros(0, dtype=torch.long))
    return Calibration(fitted, fit_scores, arrays["source_index"], arrays["distance"], tuple(settings["shape"]), seen)


def read_detector(artifact: Artifact) -> Detector:
    calibration, settings = read_calibration(artifact), artifact.settings
    counts, cuts = (settings["lower_count"], settings["upper_count"]), settings.get("cuts")
    thresholds = Thresholds(Thresholds.of(calibration.scores, *counts).reference, *counts, cuts and tuple(cuts))
    return Detector(calibration.fitted, thresholds, calibration.shape, calibration.seen_keys)
