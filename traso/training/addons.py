"""Weight averaging and adversarial weight perturbation, which combine with any loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

# Fractions of the run. Without a warm-up, the average lags at chance and AWP can collapse.
_AVERAGING_FROM, AWP_FROM = 0.025, 0.05
_LONGEST_HORIZON = 2000


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, step: int, steps: int) -> None:
    """Weights and BatchNorm statistics, over about a tenth of the run, and 2,000 steps at most."""
    since = step - _AVERAGING_FROM * steps
    horizon = min(max(steps / 10, 1), _LONGEST_HORIZON)
    decay = min(1 - 1 / horizon, (1 + since) / (10 + since)) if since >= 0 else 0.0
    for kept, live in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        kept.lerp_(live, 1 - decay) if kept.is_floating_point() else kept.copy_(live)


@contextmanager
def perturbed_weights(model: nn.Module, loss: Callable[[], Tensor], gamma: float) -> Iterator[None]:
    """Inside, each weight matrix is moved uphill by `gamma` of its own size (Wu et al., 2020)."""
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1]
    buffers = [buffer.clone() for buffer in model.buffers()]
    gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
    with torch.no_grad():
        # That pass was only a trial, and must not count in BatchNorm's statistics.
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        shifts = [g * (gamma * w.norm() / (g.norm() + 1e-20)) for w, g in zip(weights, gradients, strict=True)]
        torch._foreach_add_(list[Tensor](weights), shifts)
    yield
    with torch.no_grad():
        torch._foreach_sub_(list[Tensor](weights), shifts)
