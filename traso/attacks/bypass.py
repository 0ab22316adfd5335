"""Gradients around the steps that hide them (BPDA; Athalye et al., 2018). The forward pass stays exact."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_STEPS = {"round", "floor", "ceil", "trunc", "sign"}


class Bypass(nn.Module):
    """Treats all that comes before the first layer as the identity, and so any rounding or detaching after it."""

    def __init__(self, twin: nn.Module) -> None:
        super().__init__()
        self.twin = twin

    def forward(self, images: Tensor) -> Tensor:
        if not images.requires_grad:
            return self.twin(images)
        layers = [module for module in self.twin.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
        through = _StraightThrough()

        def reconnect(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if through.active or not inputs:
                return None
            # The model's own no_grad block, if there is one, ends here.
            torch.set_grad_enabled(True)
            inputs = (_attached(inputs[0], images), *inputs[1:])
            through.active = True
            return inputs

        with ExitStack() as stack, torch.enable_grad():
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(reconnect))
            with through:
                return self.twin(images)


def _attached(seen: Tensor, images: Tensor) -> Tensor:
    """`seen`, with the gradient of a mere rescaling of `images`."""
    if seen.ndim == 4 and seen.shape[:2] == images.shape[:2]:
        source = images if seen.shape == images.shape else F.interpolate(images, seen.shape[2:], mode="bilinear")
    elif seen.numel() == images.numel():
        source = images
    else:
        return seen
    spread = seen.detach().reshape(source.shape).std((2, 3), keepdim=True)
    slope = (spread / source.detach().std((2, 3), keepdim=True)).nan_to_num(1.0, 1.0).clamp_min(1e-3)
    return seen.detach() + (slope * (source - source.detach())).reshape(seen.shape)


class _StraightThrough(TorchFunctionMode):
    active = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.active and args and torch.is_tensor(args[0]) and args[0].requires_grad:
            if name == "detach" or name in _STEPS:
                return func(*args, **kwargs).detach() + (args[0] - args[0].detach())
            if name in ("numpy", "__array__"):
                return func(args[0].detach(), *args[1:], **kwargs)
        return func(*args, **kwargs)
