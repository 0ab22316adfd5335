"""Each image's nearest example in a norm: PGD in which every row has a budget of its own, that seeks the boundary."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from traso.attacks.efforts import cooling, cosine_step
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.pgd_loop import AttackState, pgd_loop
from traso.attacks.task import Task
from traso.errors import suppress_failure
from traso.runtime.surrogate import Surrogate
from traso.threats import L0, per_image

_TARGETS = 9
# Of each round: the entrants that an image keeps, their steps, and the first step as a multiple of the budget.
_ROUNDS = ((9, 4, 2.0), (3, 12, 1.5), (1, 44, 1.0), (1, 14, 0.2))
_TEMPERATURES = (0.0, 0.3, 1.0)
_BISECTIONS = 8
# The margin to aim at, as a share of what the whole perturbation gains.
_OVERSHOOT = 2e-3
# A budget changes by up to this share in a round's first step, and by the second at its end.
_FIRST_REACH, _LAST_REACH = 0.5, 0.02
# The first guess is made from a step of this share of the standard budget, and is at most so many times that.
_TRIAL, _MOST_TRIALS = 1 / 16, 30
# By which an example is enlarged until it survives rounding to 8 bits.
_GROWTHS = (1.0, 1.02, 1.05, 1.1, 1.2, 1.5, 2.0, 4.0, 16.0, 255.0)


@dataclass
class _Entrants:
    """Images with a target class each. Every field has a row for each."""

    owners: Tensor
    targets: Tensor
    points: Tensor
    sizes: Tensor  # the present guess at the distance to the boundary
    best: Tensor  # the nearest example so far
    distances: Tensor  # of those; infinite without one

    def __getitem__(self, rows: Tensor) -> _Entrants:
        return _Entrants(*(own[rows] for own in vars(self).values()))

    def leading(self, images: int, count: int) -> _Entrants:
        """Each image's nearest few. One that has no example yet counts by its guess, which is a low one."""
        ranks = self.distances.minimum(1.5 * self.sizes).view(images, -1).argsort(stable=True)[:, :count]
        return self[(ranks + len(self.owners) // images * torch.arange(images, device=ranks.device)[:, None]).flatten()]


def nearest(task: Task) -> Tensor:
    """Seek the smallest perturbation that changes each image's class."""
    result, rows = task.images.clone(), (~task.is_fooled_by(task.images)).nonzero().squeeze(1)
    if len(rows):
        unrounded = replace(task, budget=replace(task.budget, quantize=False))
        surrogate = _choose_surrogate(unrounded[rows[:: -(-len(rows) // 8)]])
        for some in rows.split(max(1, 4 * task.runtime.block_size // _TARGETS)):
            result[some] = _halve(unrounded[some], surrogate)
    return _survive_rounding(task, result) if task.budget.quantize else result


def _choose_surrogate(task: Task) -> Surrogate:
    gradients, sizes = task.runtime.gradients, {}
    for heat in _TEMPERATURES:
        surrogate = replace(gradients.surrogate, temperature=heat) if heat else gradients.surrogate
        # Some models cannot run with a softened backward pass.
        with suppress_failure() if heat else nullcontext():
            entrants = _seek(task, _enter(task, 1), 8, 2.0, surrogate)
            sizes[surrogate] = float(entrants.distances.minimum(3 * entrants.sizes).log().mean())
    return min(sizes, key=sizes.__getitem__)


def _halve(task: Task, surrogate: Surrogate) -> Tensor:
    entrants, best = _enter(task, _TARGETS), task.images.clone()
    distances = torch.full_like(best[:, 0, 0, 0], torch.inf)
    for number, (kept, steps, size) in enumerate(_ROUNDS):
        is_last = number == len(_ROUNDS) - 1
        own = task.runtime.gradients.surrogate if is_last else surrogate
        entrants = _seek(task, entrants.leading(len(task), kept), steps, size, own, exact=is_last)
        nearest, choice = entrants.distances.view(len(task), -1).min(1)
        found = entrants.best.unflatten(0, (len(task), -1))[torch.arange(len(task)), choice]
        better = (nearest < distances) & task.is_fooled_by(found)
        best[better], distances[better] = found[better], nearest[better]
    return _bisect(task, best, distances)


def _enter(task: Task, count: int) -> _Entrants:
    targets = likeliest_rivals(task.runtime.logits(task.images), task.labels, count)
    owners = torch.arange(len(task), device=targets.device).repeat_interleave(targets.shape[1])
    points, unknown = task.images[owners], torch.full((len(owners),), torch.inf, device=owners.device)
    return _Entrants(owners, targets.flatten(), points, unknown, points, unknown)


def _seek(
    task: Task, entrants: _Entrants, steps: int, first: float, surrogate: Surrogate, *, exact: bool = False
) -> _Entrants:
    """Run a round, from each entrant's nearest example if it has one."""
    own, threat, has_example = task[entrants.owners], task.budget, entrants.distances.isfinite()
    found = replace(entrants, sizes=entrants.distances.where(has_example, entrants.sizes))
    follow = cosine_step(steps, first, 0 if surrogate.temperature else 0.5)

    def step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        distances, left = threat.distance(state.point, own.images), 1 - number / steps
        nearer = own.is_adversarial(state.logits) & (distances < found.distances)
        found.best = state.point.where(per_image(nearer), found.best)
        found.distances = distances.where(nearer, found.distances)
        if found.sizes.isinf().any():
            sizes = _first_sizes(own, value, gradient)
        else:
            reach = 1 + torch.where(found.distances.isinf(), _FIRST_REACH, _LAST_REACH + _FIRST_REACH * left**2)
            # A Newton step, along the ray from the clean image.
            factor = 1 + _OVERSHOOT - value / _gain(gradient, state.point - own.images)
            sizes = found.sizes * factor.nan_to_num(1.0).clamp(1 / reach, reach)
        found.sizes = _within_limits(own, sizes.minimum(found.distances * (1 + left / 10)))
        state.task = replace(own, budget=threat.for_each(found.sizes))
        return follow(state, value, gradient, number)

    start, surrogates = entrants.best.where(per_image(has_example), entrants.points), cooling(surrogate, steps)
    whole = replace(own, stop_early=False)
    result = pgd_loop(whole, start, step, steps, margin, targets=found.targets, exact=exact, surrogates=surrogates)
    return replace(found, points=result.images)


def _first_sizes(task: Task, value: Tensor, gradient: Tensor) -> Tensor:
    """The distances to the boundary, if the model were linear."""
    sizes = _within_limits(task, torch.full_like(value, _TRIAL * task.budget.standard_eps))
    change = task.budget.for_each(sizes).step(task.images, gradient, sizes, task.images) - task.images
    return sizes * (-value / _gain(gradient, change)).nan_to_num(1.0).clamp_max(_MOST_TRIALS)


def _gain(gradient: Tensor, change: Tensor) -> Tensor:
    return (gradient * change).sum((1, 2, 3)).clamp_min(1e-12)


def _within_limits(task: Task, sizes: Tensor) -> Tensor:
    largest = float(task.budget.distance(white := torch.ones_like(task.images[:1]), 0 * white))
    return sizes.clamp(1.0 if isinstance(task.budget, L0) else 1e-7, largest)


def _survive_rounding(task: Task, examples: Tensor) -> Tensor:
    result, rows = examples.clone(), torch.arange(len(task), device=examples.device)
    for growth in _GROWTHS:
        result[rows] = torch.lerp(task.images[rows], examples[rows], growth)
        rows = rows[~task[rows].is_fooled_by(result[rows])]
    return result


def _bisect(task: Task, best: Tensor, distances: Tensor) -> Tensor:
    """Shrink each example for as long as it fools the model."""
    high = distances.nan_to_num(posinf=0.0)
    low = 0.8 * high
    for _ in range(_BISECTIONS):
        shrunk = task.budget.for_each(middle := (low + high) / 2).project(best, task.images)
        fooled = task.is_fooled_by(shrunk)
        best, low, high = shrunk.where(per_image(fooled), best), low.where(fooled, middle), middle.where(fooled, high)
    return best
