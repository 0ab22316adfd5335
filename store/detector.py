"""The `detector` artifact: the fitted method, and the scores that its thresholds come from."""

from dataclasses import replace

import torch

from traso.detect.calibration import Calibration
from traso.detect.detector import Detector, Fitted
from traso.detect.scorers.methods import Method
from traso.detect.scorers.scorer import restore, split_state
from traso.detect.thresholds import Thresholds
from traso.errors import blame_input
from traso.store import trust
from traso.store.artifact import Artifact
from traso.store.writer import Writer

# Their one fitted value has a setting of its own.
_OF_ONE_TRANSFORM = ("dual", "single")


def write_detector(writer: Writer, calibration: Calibration, thresholds: Thresholds) -> None:
    fitted = calibration.fitted
    method, (plain, arrays) = fitted.method, split_state(vars(fitted.scorer))
    writer.put_all("calibration/", {"distance": calibration.scores, "source_index": calibration.source_index})
    if len(calibration.seen_keys):
        writer.put("calibration/keys", calibration.seen_keys)
    if fitted.fit_scores:
        writer.put_texts("fit/sets", list(fitted.fit_scores))
        writer.put_all("fit/distance/", {str(n): scores for n, scores in enumerate(fitted.fit_scores.values())})
    writer.put_all("", {"fit/keys": fitted.keys} if len(fitted.keys) else {})
    writer.put_all("state/", arrays)
    if method.name in _OF_ONE_TRANSFORM:
        writer.settings["transform"] = plain.pop("transform")
    writer.settings |= {"method": method.name, "source": method.source and method.source.digest, "state": plain}
    writer.settings |= {key: getattr(thresholds, key) for key in ("lower_count", "upper_count", "cuts")}
    writer.settings |= {"shape": calibration.shape, "fitted_on": fitted.attacks}
    writer.results |= {"fpr_bound": thresholds.fpr_bound, "n_calibration": len(thresholds.reference)}
    if thresholds.lower_count or method.name in _OF_ONE_TRANSFORM:
        writer.results["lower"] = thresholds.lower if thresholds.lower_count else 0.0
    writer.results["upper"] = thresholds.upper


def read_calibration(artifact: Artifact) -> Calibration:
    # The arrays first: reading them checks the digest, and with it the settings.
    held, fit, settings = artifact.group("calibration/"), artifact.arrays, artifact.settings
    with blame_input(f"{artifact.path} is no whole detector"):
        name, source, no_keys = settings["method"], settings.get("source"), torch.zeros(0, dtype=torch.long)
        method = Method(name, trust.recall(source, name.rpartition(":")[0]) if source else None)
        plain = settings.get("state", {}) | ({"transform": settings["transform"]} if name in _OF_ONE_TRANSFORM else {})
        names = artifact.texts("fit/sets") if "fit/sets" in fit else []
        fitted = Fitted(
            method,
            restore(method.new(), plain, artifact.group("state/")),
            artifact.tensor("fit/keys") if "fit/keys" in fit else no_keys,
            settings.get("fitted_on", ()),
            {family: artifact.tensor(f"fit/distance/{number}") for number, family in enumerate(names)},
        )
        return Calibration(
            fitted, held["source_index"], held["distance"], tuple(settings["shape"]), held.get("keys", no_keys)
        )


def read_detector(artifact: Artifact) -> Detector:
    calibration, settings = read_calibration(artifact), artifact.settings
    with blame_input(f"{artifact.path} is no whole detector"):
        counts, cuts = (settings["lower_count"], settings["upper_count"]), settings.get("cuts")
        thresholds = replace(Thresholds.of(calibration.scores, *counts), cuts=cuts and tuple(cuts))
        if not thresholds.lower < thresholds.upper:
            raise ValueError("its thresholds are out of order")
    return Detector(calibration.fitted, thresholds, calibration.shape, calibration.seen_keys)
