"""Which images a detector learns from and is calibrated on.

Near-copies are one draw from their source and not several, so they count once and stay in one part.
"""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from traso.data.images import Images
from traso.data.near_copies import near_copy_groups
from traso.data.splits import in_part, leaders, one_of_each
from traso.steps.context import Context

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    fit: Images | None
    calibration: Images
    # Keys of images that no figure may be reported on, since they or their near-copies are in another part.
    kept_out: Tensor


def of_test_split(images: Images, context: Context) -> Parts:
    """Cut the test images. A group lies in the part of its leader, whatever sample is then taken."""
    groups = near_copy_groups(images, context.progress)
    keys, taken = images.keys[leaders(images.keys, groups)], _in_sample(images, context)
    fit, held = (in_part(keys, part) & taken for part in ("fit", "calibration"))
    kept_out = images.keys[in_part(images.keys, "report") & ~in_part(keys, "report")]
    return Parts(one_of_each(images[fit], groups[fit]), _counted_once(images[held], groups[held]), kept_out)


def of_production(production: Images, images: Images, context: Context) -> Parts:
    """Calibrate on all the `production` images, and learn from those of the test images that are unlike them."""
    own, groups = near_copy_groups(production.joined(images), context.progress).tensor_split([len(production)])
    held = _counted_once(production, own)
    keys, shared = images.keys[leaders(images.keys, groups)], torch.isin(groups, own)
    fit = in_part(keys, "fit") & ~shared & _in_sample(images, context)
    kept_out = images.keys[in_part(images.keys, "report") & (shared | in_part(keys, "fit"))]
    return Parts(one_of_each(images[fit], groups[fit]), held, torch.cat([production.keys, kept_out]))


def of_production_alone(production: Images, context: Context, learnt: Tensor | None = None) -> Parts:
    """Calibrate on all the images, less any that were `learnt` from, by their keys, and the near-copies of those."""
    groups = near_copy_groups(production, context.progress)
    known = groups[:0] if learnt is None else groups[torch.isin(production.keys, learnt)]
    new = ~torch.isin(groups, known)
    return Parts(None, _counted_once(production[new], groups[new]), production.keys)


def _in_sample(images: Images, context: Context) -> Tensor:
    return torch.isin(images.index, images.sample(context.limit, context.seed).index)


def _counted_once(images: Images, groups: Tensor) -> Images:
    kept = one_of_each(images, groups)
    if len(kept) < len(images):
        log.info("The %d calibration images count as %d: the others are copies or near-copies.", len(images), len(kept))
    return kept
