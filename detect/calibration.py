"""From test images to a detector whose false-positive rate is guaranteed."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from traso.budget import Budget
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.splits import DETECTOR_PARTS, detector_part
from traso.detect.detection import score_images
from traso.detect.detector import Detector, Thresholds
from traso.detect.fit_examples import ENOUGH, given_examples, own_examples
from traso.detect.guarantee import images_needed, tail_count
from traso.detect.selection import LOWER_SHARES, Choice, choose
from traso.detect.transforms import Transform, candidates
from traso.errors import InputError, look_up
from traso.evaluation.run import AdversarialSet
from traso.runtime import Runtime

log = logging.getLogger(__name__)
# The shares of the false alarms that each method may give the lower tail.
METHODS = {"dual": LOWER_SHARES, "single": (0.0,)}
# Pixel values of clean images to choose on. They are held in memory, with as many adversarial ones.
_FIT_VALUES = 1 << 24


@dataclass(frozen=True)
class Calibration:
    detector: Detector
    source_index: Tensor  # of the calibration images
    distances: Tensor  # theirs, in the same order
    finalists: list[Choice]  # best first; empty where there was nothing to choose


def calibrate(
    runtime: Runtime,
    images: Images,
    *,
    fpr: float = 0.05,
    method: str = "dual",
    transform: Transform | None = None,
    sets: Sequence[AdversarialSet] = (),
    budget: Budget | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Calibration:
    """Choose on the fit part of `images`, set the thresholds on the calibration part, and never read the rest."""
    shares = look_up(method, METHODS, "detection method")
    fit, held = detector_part(images, "fit"), detector_part(images, "calibration")
    # Copies of an image are one draw from its source, not several.
    held = held[torch.from_numpy(np.sort(np.unique(held.keys.numpy(), return_index=True)[1]))]
    count, tails = tail_count(len(held), fpr), 2 if shares[0] else 1
    if count < tails:
        needed, (start, end) = images_needed(tails, fpr), DETECTOR_PARTS["calibration"]
        raise InputError(
            f"A false-positive rate of {fpr:g} needs {needed} calibration images, and there are {len(held)}. "
            f"They are {end - start:.0%} of the test images, so give about {math.ceil(1.1 * needed / (end - start))} "
            "of those, or raise --fpr."
        )
    finalists: list[Choice] = []
    if transform is None or (sets and len(shares) > 1):
        most = min(max(_FIT_VALUES // runtime.cost.pixels, 128), 1000)
        families = given_examples(runtime, fit, sets, most // 4, seed)
        if len(fit) >= 2 and sum(map(len, families.values())) < ENOUGH:
            if sets:
                log.info("Too few of the given examples are successes in the fit part, so more are made.")
            families |= own_examples(runtime, fit.sample(most // 5, seed), budget or Budget(), seed, progress)
        if not families or len(fit) < 2:
            raise InputError("No attack succeeded on the fit part, so nothing can be chosen. Give only --transform.")
        clean = fit.sample(most, seed).read(runtime.device)
        transforms = [transform] if transform else candidates()
        finalists = choose(runtime, transforms, shares, count / len(held), clean, families, progress)
        transform, shares = finalists[0].transform, (finalists[0].lower_share,)
    distances = score_images(runtime, transform, held, "calibrating", progress)[0]
    thresholds = Thresholds.place(distances, count, shares[0])
    if not thresholds.lower < thresholds.upper < math.inf:
        raise InputError(
            f"Under {transform} the distances of clean images are all alike or not finite. "
            "Try another --transform, and check the model."
        )
    shape = tuple(held[:1].read().shape[1:])
    return Calibration(Detector(transform, thresholds, fpr, shape), held.index, distances, finalists)
