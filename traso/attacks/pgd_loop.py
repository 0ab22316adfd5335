"""The projected-gradient loop. Every attack that has a budget and follows gradients runs on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from traso.attacks.losses import Loss, log_odds
from traso.attacks.task import Task
from traso.runtime.surrogate import Surrogate
from traso.threats import per_image


@dataclass
class AttackState:
    """The loop's state, for the rows that are still being attacked."""

    task: Task
    rows: Tensor  # their places among the rows that began
    targets: Tensor | None
    point: Tensor
    best: Tensor
    best_value: Tensor
    logits: Tensor = field(init=False)  # at the point, for the step rule
    memory: dict[str, Tensor] = field(default_factory=dict)  # a step rule's own, one entry a row

    def keep(self, rows: Tensor) -> None:
        self.task, self.rows, self.point = self.task[rows], self.rows[rows], self.point[rows]
        self.best, self.best_value = self.best[rows], self.best_value[rows]
        self.targets = None if self.targets is None else self.targets[rows]
        self.memory = {name: values[rows] for name, values in self.memory.items()}

    def value(self, loss: Loss, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return loss(logits, self.task.labels[rows], None if self.targets is None else self.targets[rows])

    def loss_and_grad(self, loss: Loss, exact: bool, surrogate: Surrogate | None) -> tuple[Tensor, Tensor]:
        """The loss at the point, and its gradient."""
        values: list[Tensor] = []

        def recorded(logits: Tensor, rows: slice) -> Tensor:
            values.append((value := self.value(loss, logits, rows)).detach())
            return value

        self.logits, gradient = self.task.runtime.gradient(self.point, recorded, exact=exact, surrogate=surrogate)
        return torch.cat(values) if values else self.best_value, gradient


# The next point, from the state, the loss and gradient at its point, and the step's number.
StepRule = Callable[[AttackState, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class AttackResult:
    images: Tensor
    value: Tensor  # the highest loss seen, with `keep_best`
    broken: Tensor  # rows whose image is known to fool the float32 model
    outlook: Tensor | None = None  # a guess at the loss that more of the same attack could reach

    def take_examples(self, rows: Tensor, other: AttackResult) -> None:
        """Keep what another attack on some of the rows has broken."""
        self.images[rows[other.broken]], self.broken[rows[other.broken]] = other.images[other.broken], True


def pgd_loop(
    task: Task,
    start: Tensor,
    rule: StepRule,
    steps: int,
    loss: Loss = log_odds,
    *,
    keep_best: bool = False,
    targets: Tensor | None = None,
    owners: Tensor | None = None,
    exact: bool = False,
    surrogates: Sequence[Surrogate] = (),
) -> AttackResult:
    """Maximise `loss` towards `targets`, and return each row's last point, or its best.

    `surrogates`, if given, has a backward pass for each step.
    With `task.stop_early` a row leaves as soon as it is broken, and so do the others of its owner.
    Without that or `keep_best`, nothing here waits for the device.
    """
    runtime, places = task.runtime, torch.arange(len(task), device=start.device)
    owners = places if owners is None else owners
    images, broken = start.clone(), torch.zeros_like(places, dtype=torch.bool)
    values = start.new_full((len(task),), -torch.inf)
    state = AttackState(task, places, task.targets if targets is None else targets, start, start, values.clone())
    for step in range(steps + keep_best):
        if step < steps:
            value, gradient = state.loss_and_grad(loss, exact, surrogates[step] if surrogates else None)
        else:
            state.logits = runtime.logits(state.point, exact=exact)
            value = state.value(loss, state.logits)
        if keep_best:
            better = value > state.best_value
            state.best = torch.where(per_image(better), state.point, state.best)
            values[state.rows] = state.best_value = torch.where(better, value, state.best_value)
        fooled = places[:0]
        if task.stop_early or keep_best:
            fooled = _confirm(state, (state.task.margin(state.logits) > 0) & ~broken[state.rows], owners)
        if len(fooled):
            images[state.rows[fooled]], broken[state.rows[fooled]] = state.point[fooled], True
        if step < steps:
            state.point = rule(state, value, gradient, step)
        if task.stop_early and len(fooled):
            state.keep(~torch.isin(owners[state.rows], owners[state.rows[fooled]]))
        if not len(state.rows):
            break
    final = state.best if keep_best else state.point
    if keep_best and not task.stop_early:
        # The highest loss need not be a wrong answer, where an earlier point was one.
        final = torch.where(per_image(broken & ~task.is_fooled_by(final)), images, final)
    images[state.rows] = final
    return AttackResult(images, values, broken)


def _confirm(state: AttackState, seem_adversarial: Tensor, owners: Tensor) -> Tensor:
    """The rows that float32 confirms as broken. One row an owner is enough to ask about."""
    rows = seem_adversarial.nonzero().squeeze(1)
    if not len(rows):
        return rows
    owner = owners[state.rows[rows]]
    rows = rows[owner.diff(prepend=owner[:1] - 1) != 0]
    return rows[state.task[rows].is_fooled_by(state.point[rows])]


def restart(task: Task, attempts: list[Callable[[Task, Tensor], AttackResult]]) -> Tensor:
    """Make each attempt on the images that the ones before it left unbroken. It is also given their rows."""
    rows = torch.arange(len(task), device=task.images.device)
    result = attempts[0](task, rows)
    images = result.images
    for attempt in attempts[1:]:
        rows = rows[~result.broken]
        rows = rows[~task[rows].is_fooled_by(images[rows])]
        if not len(rows):
            break
        result = attempt(task[rows], rows)
        images[rows] = result.images
    return images
