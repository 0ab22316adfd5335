"""The search for a patch: many places get a few steps, and the most promising get more."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.efforts import Steps
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.task import Task
from traso.attacks.trial import choose_surrogates
from traso.runtime.surrogate import Surrogate
from traso.threats import Patch

# From a task and each image's best patch so far: a row of patches for each image, and any classes to aim at.
Starts = Callable[[Task, Tensor], tuple[Tensor, Tensor | None]]
# Of each round: the places that an image keeps, the steps at each, and the first step as a share of the pixel range.
Rounds = Sequence[tuple[int, int, float]]
_OF_PROMISING: Rounds = ((36, 2, 1.0), (12, 6, 0.7), (4, 16, 0.5), (2, 40, 0.3))
_OF_ALL: Rounds = ((900, 2, 1.0), (100, 8, 0.7), (16, 16, 0.5), (4, 40, 0.3))
_OF_RESTARTS: Rounds = ((48, 12, 0.7), (4, 30, 0.3))
_TARGETS = 3
# One promising place is tried in each square of this side, as a share of the patch's.
_REGION = 0.6
# Pixel values in all the starts of one image.
_MOST_VALUES = 1 << 25


def find_patches(task: Task) -> Tensor:
    """Return an example of each image, or else the patch that came nearest."""
    found = Steps(8, task.runtime.gradients.surrogate, first_size=1.0)(task, task.images)
    if found.broken.all():
        return found.images
    surrogate = choose_surrogates(task, found).best
    # The gradient at the clean image can say nothing of a place that would serve, so a survivor meets them all.
    stages: list[tuple[Starts, Rounds]]
    stages = [(partial(_promising_starts, surrogate), _OF_PROMISING), (_starts_everywhere, _OF_ALL)]
    for starts, rounds in (*stages, (_restarts, _OF_RESTARTS)):
        at_once = max(1, 4 * task.runtime.block_size // rounds[0][0])
        for some in filter(len, (~found.broken).nonzero().squeeze(1).split(at_once)):
            points, targets = starts(task[some], found.images[some])
            found.images[some], found.broken[some] = _halve(task[some], points, targets, rounds, surrogate)
    task.findings["masked"] += 0 if task.runtime.gradients.usable else int((~found.broken).sum())
    return found.images


def _halve(
    task: Task, points: Tensor, targets: Tensor | None, rounds: Rounds, surrogate: Surrogate
) -> tuple[Tensor, Tensor]:
    """Go on from each image's row of `points`, and return its best patch and whether that breaks it."""
    best, rows = task.images.clone(), torch.arange(len(task), device=points.device)
    is_broken = torch.zeros_like(rows, dtype=torch.bool)
    for kept, steps, size in rounds:
        points, aims = points[:, :kept], None if targets is None else targets[:, :kept].flatten()
        owners, shape = rows.repeat_interleave(points.shape[1]), points.shape[:2]
        result = Steps(steps, surrogate, first_size=size)(task[owners], points.flatten(0, 1), aims, owners)
        order = result.value.masked_fill(result.broken, torch.inf).view(shape).argsort(descending=True, stable=True)
        points = result.images.unflatten(0, shape)[torch.arange(len(rows), device=rows.device)[:, None], order]
        best[rows], is_broken[rows] = points[:, 0], result.broken.view(shape).any(1)
        left = ~is_broken[rows]
        rows, points, targets = rows[left], points[left], None if targets is None else targets.gather(1, order)[left]
        if not len(rows):
            break
    return best, is_broken


def _promising_starts(surrogate: Surrogate, task: Task, best: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the likeliest classes, the best patch by the gradient in each of the most promising regions."""
    patch, clean, each = cast(Patch, task.budget), task.images, _OF_PROMISING[0][0] // _TARGETS
    points, targets = [], []
    for rivals in likeliest_rivals(task.runtime.logits(clean), task.labels, _TARGETS).T:
        gradient = task.runtime.gradient(clean, partial(_margins, task.labels, rivals), surrogate=surrogate)[1]
        promise = patch.totals(patch.promise(gradient, clean))
        worth, places = F.max_pool2d(promise, max(1, round(_REGION * patch.eps)), ceil_mode=True, return_indices=True)
        for place in places.flatten(1).gather(1, worth.flatten(1).topk(min(each, worth[0].numel())).indices).T:
            points.append(torch.where(patch.square_at(place, clean), (gradient > 0).to(clean), clean))
            targets.append(rivals)
    return torch.stack(points, 1), torch.stack(targets, 1)


def _starts_everywhere(task: Task, best: Tensor) -> tuple[Tensor, None]:
    """A random patch at every place, or on an even grid where the places are too many."""
    patch, clean = cast(Patch, task.budget), task.images
    down, across = patch.totals(clean[:1, :1]).shape[2:]
    share = min(1, math.sqrt(min(_OF_ALL[0][0], _MOST_VALUES / clean[0].numel()) / (down * across)))
    rows, columns = (torch.linspace(0, n - 1, max(1, int(share * n))).round().long() for n in (down, across))
    squares = patch.square_at((rows[:, None] * across + columns).flatten().to(clean.device), clean)
    noise = torch.rand(clean.shape, generator=task.generator, device=task.generator.device).to(clean)
    return torch.where(squares, noise[:, None], clean[:, None]), None


def _restarts(task: Task, best: Tensor) -> tuple[Tensor, None]:
    """Other contents at each image's best place."""
    shape = (_OF_RESTARTS[0][0], *best.shape)
    directions = torch.randn(shape, generator=task.generator, device=task.generator.device).to(best)
    return torch.stack([task.step(best, own, task.budget.eps) for own in directions], 1), None


def _margins(labels: Tensor, targets: Tensor, logits: Tensor, rows: slice) -> Tensor:
    return margin(logits, labels[rows], targets[rows])
