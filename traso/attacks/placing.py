"""The search for a patch: many places get a few steps, and the most promising get more."""

from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.efforts import Steps
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.pgd_loop import AttackResult
from traso.attacks.task import Task
from traso.attacks.trial import choose_surrogates
from traso.runtime.surrogate import Surrogate
from traso.threats import Patch

# Of each round: the places that an image keeps, the steps at each, and the first step as a share of the pixel range.
_ROUNDS = ((36, 2, 1.0), (12, 6, 0.7), (4, 16, 0.5), (2, 40, 0.3))
_TARGETS = 3
# One place is tried in each square of this side, as a share of the patch's.
_REGION = 0.6


def find_patches(task: Task) -> Tensor:
    """Return an example of each image, or else the patch that came nearest."""
    found = Steps(8, task.runtime.gradients.surrogate, first_size=1.0)(task, task.images)
    if not found.broken.all():
        surrogate = choose_surrogates(task, found).best
        rows = (~found.broken).nonzero().squeeze(1)
        for some in rows.split(max(1, 4 * task.runtime.block_size // _ROUNDS[0][0])):
            found.images[some] = _halve(task[some], surrogate)
    task.findings["masked"] += 0 if task.runtime.gradients.usable else int((~task.is_fooled_by(found.images)).sum())
    return found.images


def _halve(task: Task, surrogate: Surrogate) -> Tensor:
    points, targets = _starts(task, surrogate)
    best, rows = task.images.clone(), torch.arange(len(task), device=points.device)
    for kept, steps, size in _ROUNDS:
        points, targets = points[:, :kept], targets[:, :kept]
        owners = rows.repeat_interleave(points.shape[1])
        result = Steps(steps, surrogate, first_size=size)(task[owners], points.flatten(0, 1), targets.flatten(), owners)
        points, targets, broken = _ranked(result, targets)
        best[rows] = points[:, 0]
        rows, points, targets = rows[~broken], points[~broken], targets[~broken]
        if not len(rows):
            break
    return best


def _ranked(result: AttackResult, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's points and targets, the best first, and whether it is broken."""
    order = result.value.masked_fill(result.broken, torch.inf).view_as(targets).argsort(descending=True, stable=True)
    images = torch.arange(len(order), device=order.device)[:, None]
    points = result.images.unflatten(0, targets.shape)[images, order]
    return points, targets[images, order], result.broken.view_as(targets).any(1)


def _starts(task: Task, surrogate: Surrogate) -> tuple[Tensor, Tensor]:
    """For each of the likeliest classes, the best patch by the gradient in each of the most promising regions."""
    patch, clean, each = cast(Patch, task.budget), task.images, _ROUNDS[0][0] // _TARGETS
    points, targets = [], []
    for rivals in likeliest_rivals(task.runtime.logits(clean), task.labels, _TARGETS).T:
        gradient = task.runtime.gradient(clean, partial(_margins, task.labels, rivals), surrogate=surrogate)[1]
        promise = patch.totals(patch.promise(gradient, clean))
        worth, places = F.max_pool2d(promise, max(1, round(_REGION * patch.eps)), ceil_mode=True, return_indices=True)
        for place in places.flatten(1).gather(1, worth.flatten(1).topk(min(each, worth[0].numel())).indices).T:
            points.append(torch.where(patch.square_at(place, clean), (gradient > 0).to(clean), clean))
            targets.append(rivals)
    return torch.stack(points, 1), torch.stack(targets, 1)


def _margins(labels: Tensor, targets: Tensor, logits: Tensor, rows: slice) -> Tensor:
    return margin(logits, labels[rows], targets[rows])
