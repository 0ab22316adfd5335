"""The ways in which the ensemble can spend passes on an image and a target class."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from traso.attacks.losses import log_odds, margin
from traso.attacks.pgd_loop import AttackResult, AttackState, StepRule, pgd_loop
from traso.attacks.random_search import random_search
from traso.attacks.task import Task
from traso.runtime.surrogate import Surrogate
from traso.threats import L2

# From a task, each row's best point so far, its target class and its image's number.
Effort = Callable[[Task, Tensor, Tensor, Tensor], AttackResult]
_MOMENTUM = 0.5
# The share of its first temperature at which a softened attack ends.
_COOLING = 0.02
# The budgets, as multiples of the real one, through which an attack comes in from outside.
_OUTER_BUDGETS = (4.0, 2.8, 2.0, 1.5, 1.2)
# More restarts might beat the best so far by this many times its distance from their median.
_LUCK = 3


def cosine_step(steps: int, first: float = 2.0, momentum: float = _MOMENTUM) -> StepRule:
    """A step that falls from `first` times the budget to nothing."""

    def step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        budget, point = state.task.budget, state.point
        if isinstance(budget, L2):
            # Such a step wastes its length on a pixel that is already at the end of the range.
            gradient = gradient * (point != (gradient > 0))
        elif momentum:
            gradient = L2.direction(gradient).add(state.memory.get("momentum", 0), alpha=momentum)
            state.memory["momentum"] = gradient
        size = first * budget.eps * (1 + math.cos(math.pi * number / steps)) / 2
        return state.task.step(point, gradient, size)

    return step


def cooling(surrogate: Surrogate, steps: int) -> list[Surrogate]:
    """A backward pass for each step, from the surrogate's temperature down to nearly the model's own."""
    return [replace(surrogate, temperature=surrogate.temperature * _COOLING ** (n / steps)) for n in range(steps)]


@dataclass(frozen=True)
class Steps:
    """PGD on the target's margin, or without targets on cross-entropy. A softened surrogate cools as it goes."""

    count: int
    surrogate: Surrogate
    start: Literal["best", "random", "outside"] = "best"
    first_size: float = 2.0  # as a multiple of the budget
    exact: bool = False  # in float32: bfloat16 leaves about 1% of a margin unclosed

    def __call__(
        self, task: Task, best: Tensor, targets: Tensor | None = None, owners: Tensor | None = None
    ) -> AttackResult:
        run = partial(pgd_loop, loss=log_odds if targets is None else margin, targets=targets)
        if self.start == "outside":
            start = self._from_outside(task, run)
        else:
            start = best if self.start == "best" else task.random_start()
        surrogates = cooling(self.surrogate, self.count)
        # Momentum would carry on the direction of a hotter step.
        rule = cosine_step(self.count, self.first_size, 0 if self.surrogate.temperature else _MOMENTUM)
        return run(
            task, start, rule, self.count, keep_best=True, owners=owners, exact=self.exact, surrogates=surrogates
        )

    def _from_outside(self, task: Task, run: Callable[..., AttackResult]) -> Tensor:
        """Follow an example inwards from larger budgets, which reach past the flat region around an image."""
        tasks = [replace(task, budget=task.budget.times(factor), stop_early=False) for factor in _OUTER_BUDGETS]
        steps, point = max(2, self.count // len(tasks)), tasks[0].random_start()
        for wider in tasks:
            rule = cosine_step(steps, 1.0 if wider is tasks[0] else 0.4)
            point = run(wider, wider.project(point), rule, steps, surrogates=[self.surrogate] * steps).images
        return task.project(point)


@dataclass(frozen=True)
class Restarts:
    """The best of several runs. The more they differ, the further a lucky one might get."""

    steps: Steps
    count: int

    def __call__(self, task: Task, best: Tensor, targets: Tensor, owners: Tensor) -> AttackResult:
        runs = []
        for rows in torch.arange(len(task), device=best.device).split(max(1, task.runtime.block_size // self.count)):
            copies = rows.repeat_interleave(self.count)
            result = self.steps(task[copies], best[copies], targets[copies], owners[copies])
            values = result.value.masked_fill(result.broken, torch.inf).view(len(rows), -1)
            value, choice = values.max(1)
            chosen = choice + self.count * torch.arange(len(rows), device=best.device)
            outlook = value + _LUCK * (value - values.median(1).values)
            runs.append((result.images[chosen], value, result.broken[chosen], outlook))
        return AttackResult(*map(torch.cat, zip(*runs, strict=True)))


@dataclass(frozen=True)
class Queries:
    """Random search from the best point."""

    count: int

    def __call__(self, task: Task, best: Tensor, targets: Tensor, owners: Tensor) -> AttackResult:
        return random_search(task, best, self.count, targets, owners)
