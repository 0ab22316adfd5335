"""Random search on a model's outputs, with the moves of Square (Andriushchenko et al., 2020).

Unlike that attack, it goes on from a given point, aims at a class, and tries several moves at once, so that a few
images still fill a batch.
"""

import math

import torch
from torch import Tensor

from traso.attacks.losses import margin
from traso.attacks.pgd_loop import AttackResult
from traso.attacks.task import Task
from traso.threats import L2, Linf, per_image

# A window's side, as a share of the image's: the largest at the first move and at the last, and the smallest.
_FIRST_SIDE, _LAST_SIDE, _LEAST_SIDE = 0.5, 0.1, 0.03
# The length of a move in L2, as a share of the budget.
_LENGTHS = (0.03, 0.6)
# A longer search might gain this many times as much again.
_PERSISTENCE = 6
_MOST_AT_ONCE, _FEWEST_MOVES = 8, 50


def random_search(task: Task, start: Tensor, queries: int, targets: Tensor, owners: Tensor) -> AttackResult:
    """Raise each row's margin of its target with so many queries. A broken row ends those of its owner."""
    points, values = start.clone(), start.new_full((len(task),), -torch.inf)
    broken, rows = torch.zeros_like(values, dtype=torch.bool), torch.arange(len(task), device=start.device)
    at_once = max(1, min(_MOST_AT_ONCE, task.runtime.batch_size // len(task), queries // _FEWEST_MOVES))
    moves = queries // at_once
    for number in range(moves):
        tried = rows.repeat_interleave(at_once if number else 2)
        own = task[tried]
        if number:
            trials = _moved(own, points[tried], _FIRST_SIDE * (_LAST_SIDE / _FIRST_SIDE) ** (number / moves))
        else:
            trials = torch.stack([start, _stripes(task)], 1).flatten(0, 1)
        logits = task.runtime.logits(own.project_and_round(trials) if task.budget.quantize else trials)
        fooled = own.is_adversarial(logits)
        found = margin(logits, own.labels, targets[tried]).nan_to_num(-torch.inf).masked_fill(fooled, torch.inf)
        if not number:
            at_start = found[::2]
        value, choice = found.view(len(rows), -1).max(1)
        # An equal value is taken too, so that the search can cross a plateau.
        better = value >= values[rows]
        chosen = trials.unflatten(0, (len(rows), -1))[better, choice[better]]
        points[rows[better]], values[rows[better]] = chosen, value[better]
        if fooled.any():
            broken[tried[fooled]] = True
            if not len(rows := rows[~torch.isin(owners[rows], owners[broken])]):
                break
    return AttackResult(points, values, broken, values + _PERSISTENCE * (values - at_start))


def _stripes(task: Task) -> Tensor:
    """Square's start: vertical stripes, to which convolutional networks are the most sensitive."""
    count, channels, _, width = task.images.shape
    stripes = _signs(task, count, channels, 1, width).expand_as(task.images)
    return task.step(task.images, stripes, task.budget.eps)


def _moved(task: Task, points: Tensor, largest_side: float) -> Tensor:
    change, eps = points - task.images, task.budget.eps
    window, signs = _windows(task, largest_side), _signs(task, *points.shape[:2], 1, 1)
    if task.budget.takes_signs:
        trials = task.project(change.addcmul(window, signs, value=2 * eps).add_(task.images))
        # A window that is already at that corner goes to the other, so that no query is wasted.
        idle = per_image(Linf.size(trials - points) < 0.01 * eps)
        return task.project(trials.addcmul_(window, signs * idle, value=-2 * eps))
    if task.budget.is_sparse:
        # A few values go to black or white, at the cost of the least that have changed.
        share = per_image(_log_uniform(task, 1, 1 + eps * largest_side)) / points[0].numel()
        few = _uniform(task, *points.shape) < share
        return task.project(points + 2 * few * _signs(task, *points.shape))
    # Some of the perturbation is taken from one window, and some is added in another.
    kept = 1 - _windows(task, largest_side) * per_image(_uniform(task))
    length = per_image(eps * _log_uniform(task, *_LENGTHS))
    change = (task.images + change * kept + length * L2.direction(window * signs)).clamp_(0, 1) - task.images
    return task.step(task.images, change, eps)


def _windows(task: Task, largest_side: float) -> Tensor:
    """A mask of a random square for each image."""
    sizes, inside = task.images.shape[2:], []
    side = (math.sqrt(sizes.numel()) * _log_uniform(task, _LEAST_SIDE, largest_side)).round().clamp_min(1)
    for size in sizes:
        first = (_uniform(task) * (size - side + 1).clamp_min(1)).floor()
        offsets = torch.arange(size, device=side.device) - first[:, None]
        inside.append(((offsets >= 0) & (offsets < side[:, None])).float())
    return inside[0][:, None, :, None] * inside[1][:, None, None, :]


def _uniform(task: Task, *shape: int) -> Tensor:
    values = torch.rand(shape or (len(task),), generator=task.generator, device=task.generator.device)
    return values.to(task.images.device)


def _log_uniform(task: Task, low: float, high: float) -> Tensor:
    return low * (high / low) ** _uniform(task)


def _signs(task: Task, *shape: int) -> Tensor:
    return (_uniform(task, *shape) < 0.5) * 2.0 - 1
