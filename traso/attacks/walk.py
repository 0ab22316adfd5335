"""An attack in L2 that sees only labels: a walk along the boundary.

HopSkipJump (Chen et al., 2020) estimates the boundary's normal from random probes, steps, and bisects back to the
boundary. Here the same probes do all three, so no query is spent on bisecting, and no estimate is thrown away.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.oracle import QueryTask
from traso.threats import L2, per_image
from traso.threats.threat import LEVELS

# As shares of the change: a probe's length; and, over the root of the queries so far, how far its answer moves the
# change sideways, and in or out.
_PROBE, _TURN, _PULL = 0.3, 1.2, 0.8
# The start counts as so many queries.
_HEAD_START = 30
# Starts are of several bands: from so many of the lowest frequencies up to all. The best one shows which the model is
# sensitive to, so an image's probes begin with a share of that band, and gain frequencies with each query.
_BANDS, _NARROWEST, _OF_BAND, _MORE_FREQUENCIES = 4, 24, 0.5, 0.8
# The share of a probe's power that goes where the image has edges.
_AT_EDGES = 0.8
_STARTS, _BISECTIONS, _MOST_PROBES = 12, 4, 32
# Within this multiple of the budget, an example at the budget is tried too.
_NEAR = 1.1


def walk(task: QueryTask) -> Tensor:
    """Probe around a point of the boundary. Turn towards the probes that fool, and go inwards if most of them do."""
    clean, eps, weights = task.images, task.budget.eps, _edge_weights(task.images)
    # It is not clipped, so that it remembers how hard a pixel presses against black or white.
    (change, bands), age = _start(task), _HEAD_START
    sizes = clean.new_zeros(len(task))
    while len(open_rows := task.open_rows()):
        count = min(round(math.sqrt(age) / 2), _MOST_PROBES)
        for band in range(_BANDS):
            if not len(alike := open_rows[bands[open_rows] == band]):
                continue
            # These images share the noise, which would otherwise cost as much as a small model.
            noise = _smooth_noise(task, count, _OF_BAND * _frequencies(clean, band) + _MORE_FREQUENCIES * age)
            for rows in alike.split(max(1, task.runtime.model.batch_size // count)):
                change[rows], sizes[rows] = _step(task, rows, change[rows], weights[rows], noise, age)
        if len(near := open_rows[sizes[open_rows] < _NEAR * eps]):
            task.fools(near, _at_budget(clean[near], change[near], eps))
        age += count
    return _at_budget(clean, change, eps)


def _step(
    task: QueryTask, rows: Tensor, change: Tensor, weights: Tensor, noise: Tensor, age: int
) -> tuple[Tensor, Tensor]:
    """Send the probes of some images. Returns their new changes, and the sizes of those."""
    clean, count, root = task.images[rows], len(noise), math.sqrt(noise[0].numel())
    size = _clipped_size(clean, change)
    # Rounding would wipe out a probe of less than half a level.
    length = (_PROBE * size).clamp_min(root / LEVELS / 2 * task.budget.quantize)
    probes = torch.addcmul((clean + change)[:, None], (weights * per_image(length))[:, None], noise)
    votes = task.fools(rows.repeat_interleave(count), probes.flatten(0, 1)).view(-1, count) * 2.0 - 1
    lead = votes.mean(1)
    normal = ((votes - lead[:, None]) @ noise.flatten(1)).view_as(clean)
    turned = change.addcmul(normal, weights * per_image(size * (_TURN / math.sqrt(age))))
    wanted = size * (lead * (-_PULL / math.sqrt(age))).exp()
    # Where nothing fools, clipping would let the change grow without end.
    scale = torch.minimum(wanted / _clipped_size(clean, turned), 2 * root / L2.size(turned).clamp_min(1e-9))
    return turned.mul_(per_image(scale)), wanted


def _start(task: QueryTask) -> tuple[Tensor, Tensor]:
    """The shortest change that fools, along some random directions, and its band. An image goes on until it has one."""
    clean, root = task.images, math.sqrt(task.images[0].numel())
    change, best, number = torch.zeros_like(clean), clean.new_full((len(task),), torch.inf), 0
    bands = torch.zeros_like(task.labels)
    while len(rows := task.open_rows()) and (number < _STARTS or len(rows := rows[best[rows].isinf()])):
        own, band = clean[rows], number % _BANDS
        # Later tries keep nothing of the image.
        blots = 0.7 * root * L2.direction(_smooth_noise(task, 1, _frequencies(clean, band)))
        far = (blots + (own if number < _STARTS else 0.5)).clamp(0, 1) - own
        direction, high = L2.direction(far), torch.minimum(L2.size(far), 0.9 * best[rows])
        fooled = task.fools(rows, own + per_image(high) * direction)
        rows, own, direction, high = rows[fooled], own[fooled], direction[fooled], high[fooled]
        low = torch.zeros_like(high)
        for _ in range(_BISECTIONS if len(rows) else 0):
            middle = (low + high) / 2
            fooled = task.fools(rows, own + per_image(middle) * direction)
            low, high = low.where(fooled, middle), middle.where(fooled, high)
        change[rows], best[rows], bands[rows] = per_image(high) * direction, high, band
        number += 1
    return change, bands


def _frequencies(clean: Tensor, band: int) -> float:
    return _NARROWEST * (clean[0].numel() / _NARROWEST) ** (band / (_BANDS - 1))


def _smooth_noise(task: QueryTask, count: int, frequencies: float) -> Tensor:
    """Noise of length about 1, made of about so many of the lowest cosines, as in QEBA (Li et al., 2020)."""
    channels, *sides = task.images.shape[1:]
    share = math.sqrt(frequencies / task.images[0].numel())
    down, across = (_cosines(min(side, math.ceil(share * side)), side).to(task.images.device) for side in sides)
    amounts = torch.randn(count, channels, len(down), len(across), generator=task.generator)
    return down.T @ (amounts.to(down.device) / math.sqrt(amounts[0].numel())) @ across


def _cosines(count: int, side: int) -> Tensor:
    return F.normalize(torch.cos(math.pi / side * torch.arange(count)[:, None] * (torch.arange(side) + 0.5)))


def _edge_weights(clean: Tensor) -> Tensor:
    """A weight for each pixel, with a mean square of 1. A model is the most sensitive near edges."""

    def blurred(images: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(images, (1, 1, 1, 1), "replicate"), 3, 1)

    edges = blurred((clean - blurred(clean)).square().mean(1, keepdim=True)).sqrt() + 1e-4
    return (1 - _AT_EDGES + _AT_EDGES * edges / edges.mean((1, 2, 3), keepdim=True)).sqrt()


def _clipped_size(clean: Tensor, change: Tensor) -> Tensor:
    return L2.size((clean + change).clamp_(0, 1).sub_(clean)).clamp_min(1e-9)


def _at_budget(clean: Tensor, change: Tensor, eps: float) -> Tensor:
    """The images along these changes that spend the whole budget, after clipping."""
    for _ in range(3):
        change = change * per_image((eps / _clipped_size(clean, change)).clamp_max(100))
    return L2(eps).project((clean + change).clamp_(0, 1), clean)
