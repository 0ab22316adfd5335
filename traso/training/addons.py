"""Weight averaging and mixing, weight perturbation, and the balanced softmax."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from traso.models.weights import State
from traso.runtime.team import Team
from traso.torch_internals.foreach import foreach

# Fractions of the run. Without a warm-up, the average lags at chance and AWP can collapse.
_AVERAGING_FROM, AWP_FROM = 0.025, 0.05
_LONGEST_HORIZON = 2000
# Classes are evened out to within this. The rest would cost more plain accuracy than it adds to the balanced.
_TOLERATED_RATIO = 2.5


def averaging_share(step: int, steps: int) -> float:
    """The newest weights' share of an average over about a tenth of the run, and 2,000 steps at most."""
    since = step - _AVERAGING_FROM * steps
    horizon = min(max(steps / 10, 1), _LONGEST_HORIZON)
    return max(1 / horizon, 9 / (10 + since)) if since >= 0 else 1.0


@torch.no_grad()
def update_average(average: nn.Module, model: nn.Module, share: Tensor) -> None:
    """Move the average's weights and BatchNorm statistics towards the model's. Counters stay as they are."""
    kept, live = ([t for t in (*m.parameters(), *m.buffers()) if t.is_floating_point()] for m in (average, model))
    foreach("add_", kept, foreach("mul", foreach("sub", live, kept), share))


@contextmanager
def perturbed_weights(model: nn.Module, loss: Callable[[], Tensor], gamma: float, team: Team) -> Iterator[None]:
    """AWP (Wu et al., 2020): inside, each weight matrix is moved uphill by `gamma` of its own size."""
    weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad and weight.ndim > 1]
    if not weights:
        yield
        return
    buffers = [buffer.clone() for buffer in model.buffers()]
    gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
    with torch.no_grad():
        # That pass was only a trial, and must not count in BatchNorm's statistics.
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        team.average(gradients)
        sizes, gradient_sizes = (torch.stack([*foreach("norm", tensors)]) for tensors in (weights, list(gradients)))
        shifts = foreach("mul", gradients, (gamma * sizes / (gradient_sizes + 1e-20)).unbind())
        foreach("add_", weights, shifts)
    yield
    with torch.no_grad():
        foreach("sub_", weights, shifts)


def logit_adjustment(counts: Tensor) -> Tensor:
    """The offsets of the logits in training that make a rare class count for more (Ren et al., 2020).

    A class without images gets none, so that the model still learns not to answer it.
    """
    return torch.where(counts > 0, _TOLERATED_RATIO * counts / counts.max(), 1).clamp_max(1).log()


def mixed_weights(start: State, end: State, share: float) -> State:
    """The weights and statistics so far along the line from `start` to `end`. Counters are the start's."""
    return {
        key: value.to(end[key]).lerp(end[key], share) if value.is_floating_point() else value
        for key, value in start.items()
    }
