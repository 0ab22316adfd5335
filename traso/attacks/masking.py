"""Checks, on a few images, that a model's gradients can be followed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from traso.attacks.ascent import ascend
from traso.attacks.losses import likeliest_rivals, margin
from traso.attacks.pgd import fixed_step
from traso.attacks.task import Task
from traso.budget import Budget
from traso.runtime import Runtime

# Short enough for any network to be nearly linear along it, and long enough to clear float32's rounding.
_PROBE_STEP, _PROBE_VALUES = 0.25 / 255, 3 * 32 * 32
_PLAUSIBLE_RATIO = (0.2, 5.0)


def gradients_predict(task: Task) -> bool:
    """Whether a short step along the gradient moves the margin about as far as the gradient says."""
    runtime = task.runtime
    rivals = likeliest_rivals(runtime.logits(task.images), task.labels, 1)[:, 0]
    # Off the grid of 8-bit values, on which a defence's steps may all lie.
    point = replace(task, budget=Budget(1 / 255)).random_start()
    gradient = runtime.gradient(point, lambda z, rows: margin(z, task.labels[rows], rivals[rows]), runtime.exact)[1]
    # In a larger image, the same step in every pixel would be a longer one.
    step = _PROBE_STEP * min(1, _PROBE_VALUES / point[0].numel())
    ahead, behind = ((point + sign * step * gradient.sign()).clamp(0, 1) for sign in (1, -1))
    actual = margin(runtime.logits(ahead) - runtime.logits(behind), task.labels, rivals)
    ratio = actual / (gradient * (ahead - behind)).sum((1, 2, 3))
    return bool(((ratio > _PLAUSIBLE_RATIO[0]) & (ratio < _PLAUSIBLE_RATIO[1])).float().mean() >= 0.75)


def unbounded_attack_succeeds(task: Task, twin: nn.Module) -> bool:
    """An attacker who may change the image at will must win."""
    free = replace(task, budget=Budget(1.0), stop_early=True, targets=None)
    return bool(ascend(free, free.images, fixed_step(0.05), 30, twin=twin).broken.float().mean() >= 0.5)


def has_zero_gradient(task: Task) -> Tensor:
    gradient = task.runtime.gradient(task.random_start(), task.lead)[1]
    return ~gradient.flatten(1).any(1)


def differentiates_inside(runtime: Runtime, images: Tensor) -> bool:
    """Whether the forward pass takes gradients of its own, as test-time purification does."""
    calls = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
        ) -> Any:
            calls.add(func)
            return func(*args, **(kwargs or {}))

    with Watch():
        runtime.logits(images[:2])
    return not calls.isdisjoint((torch.autograd.grad, torch.autograd.backward, Tensor.backward))
