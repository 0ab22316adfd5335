"""The `detector` artifact, with the distances that it was chosen and calibrated on."""

from traso.detect.calibration import Calibration
from traso.detect.detector import Detector, Thresholds
from traso.detect.transforms import Transform
from traso.store.artifact import Artifact
from traso.store.writer import Writer


def write_detector(writer: Writer, calibration: Calibration) -> None:
    detector, thresholds = calibration.detector, calibration.detector.thresholds
    writer.put_all("calibration/", {"distance": calibration.distances, "source_index": calibration.source_index})
    if calibration.finalists:
        fitted = calibration.finalists[0].distances
        writer.put_texts("fit/sets", list(fitted))
        writer.put_all("fit/distance/", {str(number): values for number, values in enumerate(fitted.values())})
    writer.settings |= {"transform": str(detector.transform), "fpr": detector.fpr, "shape": detector.shape}
    writer.settings |= {"lower_count": thresholds.lower_count, "upper_count": thresholds.upper_count}
    writer.results |= {"fpr_bound": thresholds.fpr_bound, "n_calibration": len(thresholds.reference)}
    writer.results |= {"lower": thresholds.lower, "upper": thresholds.upper}


def read_detector(artifact: Artifact) -> Detector:
    settings = artifact.settings
    thresholds = Thresholds.of(
        artifact.tensor("calibration/distance"), settings["lower_count"], settings["upper_count"]
    )
    return Detector(Transform.parse(settings["transform"]), thresholds, settings["fpr"], tuple(settings["shape"]))
