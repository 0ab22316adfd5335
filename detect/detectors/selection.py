"""Choosing the transformation, or a few, on the fit part."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.calibration.thresholds import Thresholds, best_share
from traso.detect.detectors.distance import joint_distance
from traso.detect.detectors.view import View, measure
from traso.detect.transforms.table import Transform, candidates, logits_under
from traso.models.outputs import logit_scale

# Even splits first, since the first wins a tie. Neither tail is ever given up: other attacks will come.
LOWER_SHARES = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9)
CLEAN_IMAGES, EXAMPLES = 1000, 250
# The choice is made at this rate whatever is asked for, so that another rate needs no new choice.
_RATE = 0.05
_FINALISTS, _FIRST_ROUND_STRIDE = 8, 4
# Where one of the paper's transformations catches this much, no more passes are spent.
_GOOD_ENOUGH = 2 / 3
# Each further one must catch so much more, since the best of many tries gains a little by chance.
_MOST_JOINED, _WORTH_A_PASS = 3, 0.04
# A shift of the logits below this share of their size could be float32's rounding, which differs between machines.
_ROUNDING, _CHECKED = 1e-5, 32


@dataclass(frozen=True)
class Choice:
    transforms: tuple[Transform, ...]
    lower_share: float
    tpr: float  # the mean over attack families, on the fit part
    separation: float  # how far into the tails the examples lie, which breaks ties
    distances: Sequence[Tensor] = field(repr=False)  # of the clean images, and then of each family

    @classmethod
    def of(cls, transforms: tuple[Transform, ...], distances: Sequence[Tensor], shares: Sequence[float]) -> Choice:
        clean, *families = distances
        share, tpr = best_share(clean, families, shares, _RATE)
        ranks = Thresholds.of(clean, int(share > 0), 1)
        depths = [-ranks.p_values(scores).mean() for scores in families]
        return cls(transforms, share, tpr, float(torch.stack(depths).mean()), distances)

    def __str__(self) -> str:
        return "+".join(map(str, self.transforms))


def choose(fitting: Fitting, shares: Sequence[float]) -> list[Choice]:
    """Rank transformations by successive halving: all see a quarter of the images, and the finalists the whole.

    If none catches much, as on a hardened model, those in reserve are tried, and then a few together.
    """
    runtime, transforms = fitting.runtime, candidates()
    groups = [fitting.images[:CLEAN_IMAGES], *(family.images[:EXAMPLES] for family in fitting.examples.values())]
    logits = [runtime.logits(images) for images in groups]

    def tried(transforms: Sequence[Transform], stride: int, job: str) -> list[Choice]:
        choices = []
        for transform in transforms:
            distances = [
                measure(runtime, partial(View.distance, transform=transform), images[::stride], (), own[::stride])
                for images, own in zip(groups, logits, strict=True)
            ]
            choices.append(Choice.of((transform,), distances, shares))
            fitting.progress(job, len(choices), len(transforms))
        return choices

    if len(groups[0]) >= 200:
        first_round = _ranked(tried(transforms, _FIRST_ROUND_STRIDE, "screening transformations"))
        transforms = [choice.transforms[0] for choice in first_round[:_FINALISTS]]
    choices = _ranked(tried(transforms, 1, "choosing a transformation"))[:_FINALISTS]
    if choices[0].tpr >= _GOOD_ENOUGH:
        return choices
    reserve = [transform for transform in candidates(reserve=True) if moves_logits(fitting, transform)]
    choices = _ranked([*choices, *tried(reserve, 1, "trying more transformations")])
    return _ranked([*_joined(choices, shares), *choices])[:_FINALISTS]


def _ranked(choices: Sequence[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda choice: (choice.tpr, choice.separation), reverse=True)


def _joined(singles: Sequence[Choice], shares: Sequence[float]) -> list[Choice]:
    """Add to the best transformation those that add most, for as long as that pays. This takes no pass."""

    def together(members: Sequence[Choice]) -> Choice:
        distances = map(joint_distance, zip(*(member.distances for member in members), strict=True))
        return Choice.of(tuple(member.transforms[0] for member in members), list(distances), shares)

    members, others, found = [singles[0]], list(singles[1:]), [singles[0]]
    while others and len(members) < _MOST_JOINED:
        tries = [together([*members, other]) for other in others]
        place = max(range(len(tries)), key=lambda place: tries[place].tpr)
        if tries[place].tpr < found[-1].tpr + _WORTH_A_PASS:
            break
        members.append(others.pop(place))
        found.append(tries[place])
    return found[1:]


def moves_logits(fitting: Fitting, transform: Transform) -> bool:
    """Whether it does so by more than rounding. Dither does not where the model is linear."""
    logits = fitting.runtime.logits(images := fitting.images[:_CHECKED])
    shifts = (logits_under(transform, fitting.runtime.logits, images) - logits).nan_to_num().abs().amax(1)
    return bool((shifts / logit_scale(logits)).nanmedian() > _ROUNDING)
