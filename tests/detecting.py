"""Calibration as the command does it."""

from dataclasses import replace

from traso.detect.calibration import parts
from traso.detect.calibration.calibrator import calibrate, fit
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.evaluation.performance import in_report
from traso.steps.context import Context
from traso.threats import Linf


def parts_of(images):
    return parts.of_test_split(images, Context())


def report_part(images):
    return images[in_report(images.keys, parts_of(images).kept_out)]


def calibrated(runtime, images, method="dual", eps=0.1, fetch=None, **settings):
    """Fit and calibrate. `fetch` reads the images once the parts are cut, which takes all of them."""
    cut = parts_of(images)
    learnt, held = (replace(part, fetch=fetch or part.fetch) for part in (cut.fit, cut.calibration))
    fitted = fit(DetectionMethod.named(method), Fitting(runtime, lambda: learnt, budget=Linf(eps)), settings)
    return calibrate(runtime, fitted, held)
