"""Backward passes that stand in for a model's own."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from traso.runtime.bpda import BPDA
from traso.runtime.softening import Softening, rectifier_slope, with_gradient_of
from traso.runtime.squashing import Squashing
from traso.torch_internals.backward_graph import keep_finite, with_soft_scripted_relus
from traso.torch_internals.kernels import without_kernels

_INSIDE = 1e-6


@dataclass(frozen=True)
class Surrogate:
    """How gradients are taken. With no field set, they are the model's own."""

    bpda: bool = False
    skip_preprocessing: bool = False
    skip_squashing: bool = False
    finite: bool = False  # keep a NaN or an infinity from spreading
    temperature: float = 0.0  # of the softening
    softmax_only: bool = False  # soften nothing else

    def __bool__(self) -> bool:
        return self != Surrogate()

    def run(self, model: nn.Module, images: Tensor) -> Tensor:
        forward: Callable[[Tensor], Tensor] = model
        softens_relus = self.temperature and not self.softmax_only
        if softens_relus and any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            forward = partial(with_soft_scripted_relus, model, partial(rectifier_slope, temperature=self.temperature))
        if self.finite:
            # At black or white itself, a root or a logarithm has no finite slope.
            images = with_gradient_of(images, images.clamp(_INSIDE, 1 - _INSIDE))
        with uncompiled(), ExitStack() as stack:
            if self.temperature:
                stack.enter_context(Softening(self.temperature, softmax_only=self.softmax_only))
            if self.bpda or self.skip_preprocessing:
                stack.enter_context(without_kernels())
                stack.enter_context(BPDA(images, skip_preprocessing=self.skip_preprocessing))
            squashing = stack.enter_context(Squashing()) if self.skip_squashing else None
            logits = forward(images)
        if squashing:
            logits = squashing.skipped(logits)
        if self.finite:
            keep_finite(logits)
        return logits


def uncompiled() -> AbstractContextManager[Any]:
    """Run a model that the user has compiled as it is written, so that its operations can be seen."""
    # Nothing is compiled unless this is loaded, and loading it takes a second.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
