"""PGD with a fixed step, and its special cases."""

from torch import Tensor

from traso.attacks.pgd_loop import AttackResult, AttackState, StepRule, pgd_loop, restart
from traso.attacks.task import Task


def fixed_step(size: float) -> StepRule:
    def step(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        return state.task.step(state.point, gradient, size)

    return step


def pgd(
    task: Task, steps: int = 10, step_size: float | None = None, restarts: int = 1, random_start: bool = True
) -> Tensor:
    """Projected gradient descent (Madry et al., 2018). The step is ε/4, or longer if there are too few."""
    rule = fixed_step(task.budget.eps * max(1 / 4, 1.25 / steps) if step_size is None else step_size)

    def attempt(task: Task, rows: Tensor) -> AttackResult:
        return pgd_loop(task, task.random_start() if random_start else task.images, rule, steps)

    return restart(task, [attempt] * restarts)


def bim(task: Task, steps: int = 10, step_size: float | None = None) -> Tensor:
    """The basic iterative method (Kurakin et al., 2017): PGD from the clean image."""
    return pgd(task, steps, step_size, random_start=False)


def fgsm(task: Task) -> Tensor:
    """The fast gradient sign method (Goodfellow et al., 2015): one step of ε."""
    return bim(task, 1, task.budget.eps)
