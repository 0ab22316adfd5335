"""The step that makes a detector."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.detect.calibration import calibrator, parts
from traso.detect.calibration.calibrator import Calibration, checked_tail_count, varied_count
from traso.detect.calibration.fitting import ENOUGH, Fitting
from traso.detect.detector import Detector
from traso.detect.detectors.methods import METHODS, OF_ONE_TRANSFORM, DetectionMethod
from traso.detect.detectors.scorer import is_two_sided
from traso.errors import InputError
from traso.evaluation.run import AdversarialSet
from traso.models.classifier import Classifier
from traso.models.pairing import framed_images
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.threats import Threat

log = logging.getLogger(__name__)
# Finds the scores of an earlier run, by the method's settings and the calibration images.
Recall = Callable[[Mapping[str, Any], Images], Calibration | None]
_PAPER_TRANSFORM = "translate:1"


def calibrate(
    model: nn.Module,
    data: Data | None,
    method: DetectionMethod,
    settings: Mapping[str, Any],
    context: Context,
    *,
    budget: Threat,
    fpr: float,
    criterion: str,
    sets: Sequence[AdversarialSet] = (),
    production: Dataset | None = None,
    recall: Recall = lambda settings, images: None,
) -> Calibration:
    """Fit the method on the fit part, and score the calibration part, or else all the `production` images."""
    if data is None:
        settings = _with_papers_transform(method, settings, "`data`")
    scorer, outside = method.new(settings), production is not None
    images = None if data is None else held_out_images(model, data)
    if production is None:
        cut = parts.of_test_split(_given(images), context)
    elif images is None:
        cut = parts.of_production_alone(_production_images(model, production, None), context)
    else:
        cut = parts.of_production(_production_images(model, production, images.shape), images, context)
    held, images = cut.calibration, images.sample(context.limit, context.seed) if images else None
    if criterion == "fpr":
        checked_tail_count(len(held), fpr, is_two_sided(scorer), outside)
    if earlier := recall({**settings, "varied images": varied_count(scorer, held, fpr)}, held):
        return earlier
    runtime = paired_runtime(model, data, images, context) if data and images else context.runtime(model, held)
    if runtime.model.access == "labels" and method.name in METHODS:
        raise InputError(f"The model gives only labels, and {method.name} needs its scores. Have it return those.")
    fitting = Fitting(runtime, lambda: _given(cut.fit), sets, budget, context.seed, context.progress)
    if runtime.model.access == "scores" and (not sets or sum(map(len, fitting.given.values())) < ENOUGH):
        # It could make no examples of its own.
        fitting.sets, settings = (), _with_papers_transform(method, settings, "gradients and too few examples")
    fitted = calibrator.fit(method, fitting, settings, criterion)
    found = calibrator.calibrate(
        runtime, fitted, held, fpr, from_outside=outside, seed=context.seed, progress=context.progress
    )
    return replace(found, kept_out=cut.kept_out)


def recalibrate(model: nn.Module, detector: Detector, production: Dataset, fpr: float, context: Context) -> Calibration:
    """Score new calibration images with a method that is fitted already."""
    images = _production_images(model, production, detector.shape)
    cut = parts.of_production_alone(images, context, detector.fitted.keys)
    held = cut.calibration
    checked_tail_count(len(held), fpr, is_two_sided(detector.fitted.scorer), all_given=True)
    runtime = context.runtime(model, held, detector.reading_of(model))
    found = calibrator.calibrate(
        runtime, detector.fitted, held, fpr, from_outside=True, seed=context.seed, progress=context.progress
    )
    # The near-copies of what it learnt from are among those that it kept out before.
    return replace(found, kept_out=torch.cat([cut.kept_out, detector.seen_keys]).unique())


def _with_papers_transform(method: DetectionMethod, settings: Mapping[str, Any], lacking: str) -> Mapping[str, Any]:
    if method.name not in OF_ONE_TRANSFORM or "transform" in settings:
        return settings
    log.warning("With no %s to choose a transformation on, the paper's is used: %s.", lacking, _PAPER_TRANSFORM)
    return {**settings, "transform": _PAPER_TRANSFORM}


def _production_images(model: nn.Module, files: Dataset, shape: Sequence[int] | None) -> Images:
    """Bring files to the shape, if one is known, even for a model of no fixed size."""
    card = cast(Classifier, model).card
    images = framed_images(card.told(input_size=tuple(shape)) if shape else card, files)
    # A model is surer of the images that it was trained on, which would void the guarantee.
    return held_out_images(model, images)


def _given(images: Images | None) -> Images:
    if images is None:
        raise InputError("This detector must first learn from other images. Give some as `data`.")
    return images
