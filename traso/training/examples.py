"""How each training method makes its adversarial examples. All of them run on the one projected-gradient loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import AttackState, pgd_loop
from traso.attacks.task import Task
from traso.search.efficiency import strategy_examples
from traso.search.strategy import Strategy
from traso.threats import per_image


@dataclass(frozen=True)
class Examples:
    images: Tensor
    survival: Tensor | None = None  # the share of the attack's iterates that were classified correctly


# From a task at the strategy's budget, the strategy, and the fraction of the run that is done.
Maker = Callable[[Task, Strategy, Tensor], Examples]


def kl_divergence(log_p: Tensor, logits: Tensor) -> Tensor:
    """KL(p ‖ softmax(logits)), from logarithms on both sides: a probability of zero would give NaN gradients."""
    return (log_p.exp() * (log_p - logits.log_softmax(1))).sum(1)


def pgd_attack(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    return Examples(strategy_examples(task, strategy))


def jittered_pgd(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    return Examples(pgd_loop(task, task.jitter(task.images), fixed_step(strategy.step_size), strategy.steps).images)


def trades_attack(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    """PGD on the KL divergence from the clean output (Zhang et al., 2019)."""
    clean = task.runtime.logits(task.images, exact=False).log_softmax(1)

    def loss(logits: Tensor, labels: Tensor, log_p: Tensor | None) -> Tensor:
        assert log_p is not None
        return kl_divergence(log_p, logits)

    start, rule = task.jitter(task.images), fixed_step(strategy.step_size)
    return Examples(pgd_loop(task, start, rule, strategy.steps, loss, targets=clean).images)


def gairat_attack(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    """PGD that counts the steps that each image survives (Zhang et al., 2021)."""
    step, survived = fixed_step(strategy.step_size), torch.zeros_like(task.labels)

    def rule(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        survived.add_(state.logits.argmax(1) == task.labels)
        return step(state, value, gradient, number)

    return Examples(pgd_loop(task, task.random_start(), rule, strategy.steps).images, survived / strategy.steps)


def fat_attack(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    """PGD that stops an image once it has been wrong for τ steps (Zhang et al., 2020)."""
    # τ is 0, then 1 and 2, from the authors' epochs 50 and 90 of 120.
    patience = torch.zeros_like(task.labels) + (done >= 50 / 120) + (done >= 90 / 120)
    found = task.random_start()

    def rule(state: AttackState, value: Tensor, gradient: Tensor, number: int) -> Tensor:
        patience[state.rows] -= (state.logits.argmax(1) != state.task.labels).long()
        ahead = state.task.step(state.task.jitter(state.point), gradient, strategy.step_size)
        going = patience[state.rows] >= 0
        found[state.rows] = state.point = torch.where(per_image(going), ahead, state.point)
        # A GPU would lose more by waiting for the count than it gains from a smaller batch.
        if going.is_cpu:
            state.keep(going)
        return state.point

    pgd_loop(task, found.clone(), rule, strategy.steps)
    return Examples(found)


def n_fgsm(task: Task, strategy: Strategy, done: Tensor) -> Examples:
    """Noise of twice the budget, then one step of the budget, not projected back (de Jorge et al., 2022)."""
    return pgd_attack(task, replace(strategy, noise_size=2 * strategy.eps), done)
