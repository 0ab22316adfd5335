"""Auto-PGD (Croce and Hein, 2020): momentum, and a step that halves when progress stalls."""

from functools import partial

import torch
from torch import Tensor

from traso.attacks.losses import LOSSES, Loss, likeliest_rivals, margin
from traso.attacks.pgd_loop import AttackResult, AttackState, StepRule, pgd_loop, restart
from traso.attacks.task import Task
from traso.errors import look_up
from traso.threats import per_image

_MOMENTUM = 0.25
_RISING_SHARE = 0.75


def checkpoints(steps: int) -> dict[int, int]:
    """The steps at which progress is reviewed, each with the number of steps since the last."""
    gap, shortest, decrease = (max(int(share * steps), 1) for share in (0.22, 0.06, 0.03))
    reviews, at = {}, gap
    while at < steps:
        reviews[at] = gap
        gap = max(gap - decrease, shortest)
        at += gap
    return reviews


def auto_step(steps: int) -> StepRule:
    reviews = checkpoints(steps)

    def step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        task, memory, point = state.task, state.memory, state.point
        if number == 0:
            memory.update(size=torch.full_like(value, 2 * task.budget.eps), rises=torch.zeros_like(value))
            memory.update(halved=torch.ones_like(value, dtype=torch.bool), reviewed_best=value, value=value)
            memory.update(previous=point, best_gradient=gradient)
        memory["rises"] = memory["rises"] + (value > memory["value"])
        memory["best_gradient"] = torch.where(per_image(value >= state.best_value), gradient, memory["best_gradient"])
        if number in reviews:
            stalled = ~memory["halved"] & (state.best_value <= memory["reviewed_best"])
            halve = stalled | (memory["rises"] <= _RISING_SHARE * reviews[number])
            point = torch.where(per_image(halve), state.best, point)
            gradient = torch.where(per_image(halve), memory["best_gradient"], gradient)
            memory.update(size=memory["size"] / (1 + halve), halved=halve, reviewed_best=state.best_value)
            memory.update(rises=torch.zeros_like(value))
        ahead = task.step(point, gradient, memory["size"])
        if number > 0:
            ahead = task.project(torch.lerp(ahead, 2 * point - memory["previous"], _MOMENTUM))
        memory.update(previous=point, value=value)
        return ahead

    return step


def apgd(task: Task, steps: int = 100, restarts: int = 1, loss: str = "ce") -> Tensor:
    chosen = _usable_loss(task, loss, targeted=task.targets is not None)
    return restart(task, [partial(_attempt, steps, chosen, None)] * restarts)


def apgd_t(task: Task, steps: int = 100, rivals: int = 9, loss: str = "dlr") -> Tensor:
    """Targeted Auto-PGD (Croce and Hein, 2020), at each of the likeliest wrong classes in turn."""
    chosen = _usable_loss(task, loss, targeted=True)
    ranked = likeliest_rivals(task.runtime.logits(task.images), task.labels, rivals)
    return restart(task, [partial(_attempt, steps, chosen, targets) for targets in ranked.T])


def _attempt(steps: int, loss: Loss, targets: Tensor | None, task: Task, rows: Tensor) -> AttackResult:
    targets = None if targets is None else targets[rows]
    return pgd_loop(task, task.random_start(), auto_step(steps), steps, loss, keep_best=True, targets=targets)


def _usable_loss(task: Task, name: str, *, targeted: bool) -> Loss:
    if name == "dlr" and task.runtime.classes < 3 + targeted:
        task.findings["margin_for_dlr"] += 1
        return margin
    return look_up(name, LOSSES, "loss")
