"""Calibration as the command does it."""

from functools import partial

from traso.budget import Budget
from traso.data.splits import detector_part
from traso.detect.calibration import calibrate, distinct, fit
from traso.detect.fitting import Fitting
from traso.detect.scorers.methods import Method


def calibrated(runtime, images, method="dual", eps=0.1, **settings):
    fitting = Fitting(runtime, partial(detector_part, images, "fit"), budget=Budget(eps))
    fitted = fit(Method.named(method), fitting, settings)
    return calibrate(runtime, fitted, distinct(detector_part(images, "calibration")))
