"""Choosing the transformation, on the fit part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from traso.detect.calibration.fitting import Fitting
from traso.detect.calibration.thresholds import Thresholds, best_share
from traso.detect.detectors.view import View, measure
from traso.detect.transforms.table import Transform

# Even splits first, since the first wins a tie. Neither tail is ever given up: other attacks will come.
LOWER_SHARES = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9)
CLEAN_IMAGES, EXAMPLES = 1000, 250
# The choice is made at this rate whatever is asked for, so that another rate needs no new choice.
_RATE = 0.05
_FINALISTS, _FIRST_ROUND_STRIDE = 8, 4


@dataclass(frozen=True)
class Choice:
    transform: Transform
    lower_share: float
    tpr: float  # the mean over attack families, on the fit part
    separation: float  # how far into the tails the examples lie, which breaks ties


def choose(fitting: Fitting, transforms: Sequence[Transform], shares: Sequence[float]) -> list[Choice]:
    """Rank transformations by successive halving: all see a quarter of the images, and the finalists the whole."""
    runtime = fitting.runtime
    groups = [fitting.images[:CLEAN_IMAGES], *(family.images[:EXAMPLES] for family in fitting.examples.values())]
    logits = [runtime.logits(images) for images in groups]
    strides = [_FIRST_ROUND_STRIDE, 1] if len(transforms) > _FINALISTS and len(groups[0]) >= 200 else [1]
    done, total = 0.0, len(transforms) / strides[0] + _FINALISTS * (len(strides) - 1)
    for stride in strides:
        choices = []
        for transform in transforms:
            clean, *families = (
                measure(runtime, partial(View.distance, transform=transform), images[::stride], (), own[::stride])
                for images, own in zip(groups, logits, strict=True)
            )
            share, tpr = best_share(clean, families, shares, _RATE)
            ranks = Thresholds.of(clean, int(share > 0), 1)
            depths = [-ranks.p_values(scores).mean() for scores in families]
            choices.append(Choice(transform, share, tpr, float(torch.stack(depths).mean())))
            fitting.progress("choosing a transformation", done := done + 1 / stride, total)
        choices = sorted(choices, key=lambda choice: (choice.tpr, choice.separation), reverse=True)[:_FINALISTS]
        transforms = [choice.transform for choice in choices]
    return choices
