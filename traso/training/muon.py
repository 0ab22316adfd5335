"""Muon (Jordan et al., 2024), with each filter's step in proportion to that filter's size."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from traso.torch_internals.foreach import foreach

# The authors' polynomial. It lifts small singular values quickly, and leaves the large ones between 0.7 and 1.2.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4
# Of the mean size in its layer. Without it, a filter that pretraining has switched off could never come back.
_LEAST_SIZE = 0.1
# That of a row as PyTorch initialises it, for a layer that starts at zero.
_USUAL_SIZE = 3**-0.5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of a stack of matrices near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
    if matrices.dtype == torch.bfloat16 or matrices.shape[2] < 2 * matrices.shape[1]:
        for _ in range(_ITERATIONS):
            matrices = _factor(matrices @ matrices.mT) @ matrices
        return matrices
    # The same on the small Gram matrices alone: half the work for a convolution, but too much for bfloat16.
    gram = matrices @ matrices.mT
    product = factor = _factor(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        product = (factor := _factor(gram)) @ product
    return product @ matrices


def _factor(gram: Tensor) -> Tensor:
    linear, cubic, quintic = _COEFFICIENTS
    factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor


class Muon:
    """Moves each filter by about `rate` times the size that it had at the start.

    Models that compute the same with other scales of weights, as they may before BatchNorm, then learn alike.
    torch.optim.Muon takes no convolutions, and has one scale for all rows.
    """

    def __init__(self, weights: Sequence[Tensor], momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        self._momentum, self._weight_decay, self._dtype = momentum, weight_decay, dtype
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape, weight.stride()].append(weight)
        self._groups = list(by_shape.values())
        stacks = [torch.stack([_rows(weight.detach()) for weight in group]) for group in self._groups]
        self._sizes = [_filter_sizes(stack) for stack in stacks]
        self.velocities = [torch.zeros_like(stack) for stack in stacks]

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        for group, sizes, velocity in zip(self._groups, self._sizes, self.velocities, strict=True):
            places = [place for place, weight in enumerate(group) if weight.grad is not None]
            if not places:
                continue
            gradient = torch.stack([_rows(torch.zeros_like(w) if w.grad is None else w.grad) for w in group]).mul_(
                sizes
            )
            velocity.lerp_(gradient, 1 - self._momentum)
            update = orthogonalize(gradient.lerp_(velocity, self._momentum).to(self._dtype)).float()
            mean_size = update.norm(dim=(1, 2), keepdim=True) / update.shape[1] ** 0.5
            update *= sizes * (rate / mean_size.clamp_min(1e-20))
            moved = [group[place] for place in places]
            if self._weight_decay:
                foreach("mul_", moved, 1 - rate * self._weight_decay)
            foreach("sub_", moved, [_unflattened(update[place], group[place]) for place in places])


def _filter_sizes(stack: Tensor) -> Tensor:
    sizes = stack.norm(dim=2, keepdim=True)
    mean = sizes.mean(1, keepdim=True)
    return torch.where(mean > 0, sizes.maximum(_LEAST_SIZE * mean), _USUAL_SIZE)


def _rows(weight: Tensor) -> Tensor:
    """A row for each filter. Columns are in the order of a channels-last tensor, for which that needs no copy."""
    return weight.movedim(1, -1).flatten(1)


def _unflattened(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(like.movedim(1, -1).shape).movedim(-1, 1)
