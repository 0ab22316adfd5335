"""Checks, on a few images, that a model's gradients can be followed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import pgd_loop
from traso.attacks.task import Task
from traso.runtime import Runtime
from traso.runtime.surrogate import uncompiled
from traso.threats import Linf


def unbounded_attack_succeeds(task: Task) -> bool:
    """Whether PGD breaks most images when it may change them at will, as it must under any threat model."""
    free = replace(task, budget=Linf(1.0), stop_early=True, targets=None)
    return bool(pgd_loop(free, free.images, fixed_step(0.05), 30).broken.float().mean() >= 0.5)


def has_zero_gradient(task: Task) -> Tensor:
    gradient = task.runtime.gradient(task.random_start(), task.margin)[1]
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

    # Not by `runtime.logits`, whose replay of a CUDA graph would run no Python.
    with torch.no_grad(), uncompiled(), Watch():
        runtime.module(exact=True)(images[:2])
    return not calls.isdisjoint((torch.autograd.grad, torch.autograd.backward, Tensor.backward))
