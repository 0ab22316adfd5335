"""The geometry of a budget: how to measure, start, step and project."""

from typing import Protocol

import torch
from torch import Tensor

from traso.budget import Budget

_LEVELS = 255
_BISECTIONS = 12


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Norm(Protocol):
    def size(self, change: Tensor) -> Tensor: ...

    def random(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Random changes of size 1 at most."""

    def direction(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most."""

    def shrink(self, change: Tensor, eps: float) -> Tensor: ...

    def quantize(self, images: Tensor, clean: Tensor, eps: float) -> Tensor:
        """Round to 8 bits without leaving the budget."""


class Linf:
    def size(self, change: Tensor) -> Tensor:
        return change.abs().amax((1, 2, 3))

    def random(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.empty(shape, device=generator.device).uniform_(-1, 1, generator=generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def shrink(self, change: Tensor, eps: float) -> Tensor:
        return change.clamp(-eps, eps)

    def quantize(self, images: Tensor, clean: Tensor, eps: float) -> Tensor:
        # The allowance keeps a level that float32 puts a hair outside the budget.
        low, high = ((clean - eps) * _LEVELS - 1e-4).ceil(), ((clean + eps) * _LEVELS + 1e-4).floor()
        return (images * _LEVELS).round().clamp(low, high).clamp(0, _LEVELS) / _LEVELS


class L2:
    def size(self, change: Tensor) -> Tensor:
        # More accurate in float32 than torch.linalg.norm.
        return change.square().sum((1, 2, 3)).sqrt()

    def random(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        noise = torch.randn(shape, generator=generator, device=generator.device)
        radius = torch.rand(len(noise), generator=generator, device=generator.device)
        return self.direction(noise) * per_image(radius)

    def direction(self, gradient: Tensor) -> Tensor:
        # Scaled first, since the square of a tiny gradient underflows.
        gradient = gradient / per_image(Linf().size(gradient).clamp_min(1e-37))
        return gradient / per_image(self.size(gradient).clamp_min(1))

    def shrink(self, change: Tensor, eps: float) -> Tensor:
        # Slightly inside, so that float32 rounding never crosses the budget and shrinking twice changes nothing.
        size = self.size(change)
        return change * per_image(torch.where(size > eps * (1 - 1e-6), eps * (1 - 3e-6) / size, 1.0))

    def quantize(self, images: Tensor, clean: Tensor, eps: float) -> Tensor:
        def attempt(scale: Tensor) -> tuple[Tensor, Tensor]:
            result = round_to_bytes(torch.lerp(clean, images, per_image(scale)))
            return result, self.size(result - clean) <= eps * (1 - 1e-6)

        high = images.new_ones(len(images))
        result, fits = attempt(high)
        if fits.all():
            return result
        low = fits.float()
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = attempt(middle)[1]
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        return attempt(low)[0]


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2()}


def round_to_bytes(images: Tensor) -> Tensor:
    return (images * _LEVELS).round() / _LEVELS


def project(images: Tensor, clean: Tensor, budget: Budget) -> Tensor:
    """Into the budget, then into [0, 1]."""
    return NORMS[budget.norm].shrink(images - clean, budget.eps).add_(clean).clamp_(0, 1)


def admit(images: Tensor, clean: Tensor, budget: Budget) -> Tensor:
    """The form in which an example is judged and stored: finite, in range, in budget, and 8-bit if asked."""
    images = project(torch.where(images.isfinite(), images, clean), clean, budget)
    return NORMS[budget.norm].quantize(images, clean, budget.eps) if budget.quantize else images
