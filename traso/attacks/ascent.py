"""The projected-gradient loop. Every attack that has a budget and follows gradients runs on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from traso.attacks.losses import Loss, cross_entropy
from traso.attacks.norms import per_image
from traso.attacks.task import Task
from traso.runtime.surrogate import Surrogate


@dataclass
class Climb:
    """The rows that are still being attacked."""

    task: Task
    rows: Tensor  # their places among the rows that began
    aims: Tensor | None
    point: Tensor
    best: Tensor
    best_value: Tensor
    logits: Tensor = field(init=False)  # at the point, for the step rule
    memory: dict[str, Tensor] = field(default_factory=dict)  # a step rule's own, one entry a row

    def keep(self, rows: Tensor) -> None:
        self.task, self.rows, self.point = self.task[rows], self.rows[rows], self.point[rows]
        self.best, self.best_value = self.best[rows], self.best_value[rows]
        self.aims = None if self.aims is None else self.aims[rows]
        self.memory = {name: values[rows] for name, values in self.memory.items()}

    def value(self, loss: Loss, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return loss(logits, self.task.labels[rows], None if self.aims is None else self.aims[rows])

    def slope(self, loss: Loss, twin: nn.Module, surrogate: Surrogate | None) -> tuple[Tensor, Tensor]:
        """The loss at the point, and its gradient."""
        values: list[Tensor] = []

        def kept(logits: Tensor, rows: slice) -> Tensor:
            values.append((value := self.value(loss, logits, rows)).detach())
            return value

        self.logits, gradient = self.task.runtime.gradient(self.point, kept, twin, surrogate)
        return torch.cat(values) if values else self.best_value, gradient


# The next point, from the climb, the loss and gradient at its point, and the step's number.
StepRule = Callable[[Climb, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class Ascent:
    images: Tensor
    value: Tensor  # the highest loss seen, with `keep_best`
    broken: Tensor  # rows whose image is known to fool the float32 model
    outlook: Tensor | None = None  # a guess at the loss that more of the same attack could reach

    def take_examples(self, rows: Tensor, other: "Ascent") -> None:
        """Keep what another attack on some of the rows has broken."""
        self.images[rows[other.broken]], self.broken[rows[other.broken]] = other.images[other.broken], True


def ascend(
    task: Task,
    start: Tensor,
    rule: StepRule,
    steps: int,
    loss: Loss = cross_entropy,
    *,
    keep_best: bool = False,
    aims: Tensor | None = None,
    owners: Tensor | None = None,
    twin: nn.Module | None = None,
    surrogates: Sequence[Surrogate] = (),
) -> Ascent:
    """Climb `loss` towards `aims`, and return each row's last point, or its best.

    `surrogates`, if given, has a backward pass for each step.
    With `task.stop_early` a row leaves as soon as it is broken, and so do the others of its owner.
    Without that or `keep_best`, nothing here waits for the device.
    """
    runtime, places = task.runtime, torch.arange(len(task), device=start.device)
    twin = runtime.fast if twin is None else twin
    owners = places if owners is None else owners
    images, broken = start.clone(), torch.zeros_like(places, dtype=torch.bool)
    values = start.new_full((len(task),), -torch.inf)
    climb = Climb(task, places, task.targets if aims is None else aims, start, start, values.clone())
    for step in range(steps + keep_best):
        if step < steps:
            value, gradient = climb.slope(loss, twin, surrogates[step] if surrogates else None)
        else:
            climb.logits = runtime.logits(climb.point, twin)
            value = climb.value(loss, climb.logits)
        if keep_best:
            better = value > climb.best_value
            climb.best = torch.where(per_image(better), climb.point, climb.best)
            values[climb.rows] = climb.best_value = torch.where(better, value, climb.best_value)
        won = places[:0]
        if task.stop_early or keep_best:
            won = _confirm(climb, (climb.task.lead(climb.logits) > 0) & ~broken[climb.rows], owners)
        if len(won):
            images[climb.rows[won]], broken[climb.rows[won]] = climb.point[won], True
        if step < steps:
            climb.point = rule(climb, value, gradient, step)
        if task.stop_early and len(won):
            climb.keep(~torch.isin(owners[climb.rows], owners[climb.rows[won]]))
        if not len(climb.rows):
            break
    final = climb.best if keep_best else climb.point
    if keep_best and not task.stop_early:
        # The highest loss need not be a wrong answer, where an earlier point was one.
        final = torch.where(per_image(broken & ~task.is_won_by(final)), images, final)
    images[climb.rows] = final
    return Ascent(images, values, broken)


def _confirm(climb: Climb, seem_won: Tensor, owners: Tensor) -> Tensor:
    """The rows that float32 confirms as broken. One row an owner is enough to ask about."""
    rows = seem_won.nonzero().squeeze(1)
    if not len(rows):
        return rows
    owner = owners[climb.rows[rows]]
    rows = rows[owner.diff(prepend=owner[:1] - 1) != 0]
    return rows[climb.task[rows].is_won_by(climb.point[rows])]


def restart(task: Task, attempts: list[Callable[[Task, Tensor], Ascent]]) -> Tensor:
    """Make each attempt on the images that the ones before it left standing. It is also given their rows."""
    rows = torch.arange(len(task), device=task.images.device)
    ascent = attempts[0](task, rows)
    images = ascent.images
    for attempt in attempts[1:]:
        rows = rows[~ascent.broken]
        rows = rows[~task[rows].is_won_by(images[rows])]
        if not len(rows):
            break
        ascent = attempt(task[rows], rows)
        images[rows] = ascent.images
    return images
