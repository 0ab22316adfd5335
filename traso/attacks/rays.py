"""RayS (Chen and Gu, 2020): an attack in L∞ that sees only labels."""

import math

import torch
from torch import Tensor

from traso.attacks.oracle import QueryTask
from traso.threats import SLACK, per_image
from traso.threats.threat import LEVELS

# A radius is sought to within what a flip may gain: this share, times its block's part of the image to a power.
_TOLERANCE, _POWER = 0.15, 2 / 3
_FIRST_CUT = 0.5


def rays(task: QueryTask) -> Tensor:
    """Keep a sign for each value, and the radius at which they fool. Flip ever smaller blocks, and keep what fools.

    Every image is at its own place in the search, so each call asks once about all that are left. After a flip the
    radius is cut by growing shares, which takes fewer queries than the paper's bisection from zero.
    """
    clean, budget, shape = task.images, task.budget, task.images.shape[1:]
    places = torch.arange(shape.numel(), device=clean.device).view(shape).float()
    middles, halves = (own.to(clean.device) for own in _blocks(shape.numel()))
    tolerances = _TOLERANCE * (2 * halves / shape.numel()) ** _POWER
    least = math.floor((budget.eps + SLACK) * LEVELS) / LEVELS if budget.quantize else budget.eps
    # Values reach the next 8-bit level one after another, so that a radius between two levels still tells flips apart.
    dither = (0.98 * (torch.rand(shape, generator=task.generator) - 0.5) / LEVELS).to(clean.device)
    signs, radii, blocks = torch.ones_like(clean), clean.new_ones(len(task)), torch.zeros_like(task.labels)
    # The logarithm of the factor by which the next query lowers the radius, or zero if it tries a flip.
    cuts = torch.zeros_like(radii)
    has_fooled, is_falling = (torch.zeros_like(radii, dtype=torch.bool) for _ in range(2))
    while len(rows := task.open_rows()):
        cut, radius, block, is_first = cuts[rows], radii[rows], blocks[rows] % len(middles), ~has_fooled[rows]
        flips, tried = cut == 0, (radius * (-cut).exp()).clamp_min(least)
        outside = (places - per_image(middles[block])).abs_().sub_(per_image(halves[block].where(flips, -1.0)))
        trial = outside.sign_().mul_(signs[rows])
        sizes = per_image(tried) + dither * per_image(tried > least) if budget.quantize else per_image(tried)
        fooled = task.fools(rows, clean[rows].addcmul_(trial, sizes))
        # Until something fools, every flip is kept, so that the search wanders far among the corners of the cube.
        kept = flips & (fooled | is_first)
        signs[rows[kept]], radii[rows] = trial[kept], tried.where(fooled, radius)
        # Cuts double until one fails, and then halve.
        falls = fooled & (flips | is_falling[rows])
        tolerance = tolerances[block]
        cut = torch.where(flips, fooled * tolerance.masked_fill(is_first, _FIRST_CUT), cut * (0.5 + 1.5 * falls))
        cuts[rows], is_falling[rows] = cut * ((cut >= tolerance) & (radii[rows] > least)), falls
        blocks[rows], has_fooled[rows] = block + (cuts[rows] == 0), fooled | ~is_first
    return clean + budget.eps * signs


def _blocks(size: int) -> tuple[Tensor, Tensor]:
    """The middle and half the length of each block: the whole, its halves, and so on down to single values."""
    edges = [torch.arange(2**level + 1) * size // 2**level for level in range((size - 1).bit_length() + 1)]
    starts, lengths = torch.cat([own[:-1] for own in edges]), torch.cat([own.diff() for own in edges])
    return (starts + (lengths - 1) / 2)[lengths > 0], lengths[lengths > 0] / 2
