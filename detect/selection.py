"""Choosing the transformation and the split between the tails, on the fit part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from traso.callbacks import Progress
from traso.detect.detector import Thresholds
from traso.detect.distance import measure
from traso.detect.transforms import Transform
from traso.runtime import Runtime

# Even splits first, since the first wins a tie. Neither tail is ever given up: other attacks will come.
LOWER_SHARES = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9)
_FINALISTS, _FIRST_ROUND_STRIDE = 8, 4


@dataclass(frozen=True)
class Choice:
    transform: Transform
    lower_share: float
    tpr: float  # the mean over attack families, on the fit part
    separation: float  # how far into the tails the examples lie, which breaks ties
    distances: dict[str, Tensor]  # "clean", and each family


def choose(
    runtime: Runtime,
    transforms: Sequence[Transform],
    shares: Sequence[float],
    tail_rate: float,
    clean: Tensor,
    families: Mapping[str, Tensor],
    progress: Progress,
) -> list[Choice]:
    """The finalists, best first. All candidates see a quarter of the images, and the best of them the whole."""
    groups = {"clean": clean, **families}
    logits = {name: runtime.logits(images) for name, images in groups.items()}
    strides = [_FIRST_ROUND_STRIDE, 1] if len(transforms) > _FINALISTS and len(clean) >= 200 else [1]
    done, total = 0.0, len(transforms) / strides[0] + _FINALISTS * (len(strides) - 1)
    for stride in strides:
        choices = []
        for transform in transforms:
            distances = {
                name: measure(runtime, transform, images[::stride], logits[name][::stride])
                for name, images in groups.items()
            }
            choices.append(_best_split(transform, distances, shares, tail_rate))
            progress("choosing a transformation", done := done + 1 / stride, total)
        choices = sorted(choices, key=lambda choice: (choice.tpr, choice.separation), reverse=True)[:_FINALISTS]
        transforms = [choice.transform for choice in choices]
    return choices


def _best_split(
    transform: Transform, distances: dict[str, Tensor], shares: Sequence[float], tail_rate: float
) -> Choice:
    clean, *families = distances.values()
    count = min(max(round(tail_rate * len(clean)), 2), len(clean))

    def judge(share: float) -> Choice:
        thresholds = Thresholds.place(clean, count, share)
        tpr = torch.stack([thresholds.flags(family).double().mean() for family in families]).mean()
        separation = torch.stack([thresholds.suspicion(family).double().mean() for family in families]).mean()
        # Bit depth leaves black-and-white images as they are, which would look like a perfect detector.
        tpr *= thresholds.lower < thresholds.upper
        return Choice(transform, share, float(tpr), float(separation), distances)

    return max(map(judge, shares), key=lambda choice: choice.tpr)
