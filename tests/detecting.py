"""Calibration as the command does it."""

from functools import partial

from traso.data.splits import detector_part
from traso.detect.calibration.calibrator import calibrate, fit
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.methods import DetectionMethod
from traso.threats import Linf


def calibrated(runtime, images, method="dual", eps=0.1, **settings):
    fitting = Fitting(runtime, partial(detector_part, images, "fit"), budget=Linf(eps))
    fitted = fit(DetectionMethod.named(method), fitting, settings)
    return calibrate(runtime, fitted, detector_part(images, "calibration"))
