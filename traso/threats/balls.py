"""Threat models that bound a norm of the change to the pixels."""

from abc import abstractmethod

import torch
from torch import Tensor

from traso.errors import InputError
from traso.sizes import format_size
from traso.threats.threat import LEVELS, SLACK, Threat, per_image, round_to_bytes

_BISECTIONS = 12
# TRADES's, at 8/255. A budget near its own size would be lost in it, so there it shrinks.
_JITTER = 0.001


class Ball(Threat):
    """A ball around the clean image, within [0, 1]."""

    least_8_bit_eps = 1 / LEVELS - SLACK

    @classmethod
    @abstractmethod
    def size(cls, change: Tensor) -> Tensor:
        """The norm of each image's change."""

    @classmethod
    @abstractmethod
    def direction(cls, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most."""

    @abstractmethod
    def noise(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        """Random changes of size 1 at most."""

    @abstractmethod
    def shrink(self, change: Tensor) -> Tensor:
        """Project changes onto the ball."""

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.size(images - clean)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.shrink(images - clean).add_(clean).clamp_(0, 1)

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return self.project(clean.add(self.noise(clean.shape, generator).to(clean.device), alpha=self.eps), clean)

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        if isinstance(size, Tensor):
            return self.project(images + per_image(size) * self.direction(gradient), clean)
        return self.project(images.add(self.direction(gradient), alpha=size), clean)

    def jitter(self, images: Tensor, clean: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(images.shape, generator=generator, device=generator.device)
        return self.project(images.add(noise.to(images.device), alpha=min(_JITTER, self.eps / 30)), clean)

    def round(self, images: Tensor, clean: Tensor) -> Tensor:
        """Bisect towards the clean image until the rounded one fits."""

        def attempt(scale: Tensor) -> tuple[Tensor, Tensor]:
            result = round_to_bytes(torch.lerp(clean, images, per_image(scale)))
            return result, self.size(result - clean) <= self.eps * (1 - 1e-6)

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


class Linf(Ball):
    """No pixel changes by more than `eps`."""

    norm, title, aliases, standard_eps, max_eps, takes_signs = "linf", "L∞", ("inf", "l∞"), 8 / 255, 1.0, True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bounded and self.eps > self.max_eps:
            raise InputError(
                f"An L∞ budget of {self.eps:g} exceeds the pixel range [0, 1]. Did you mean {self.eps:g}/255?"
            )

    @classmethod
    def size(cls, change: Tensor) -> Tensor:
        return change.abs().amax((1, 2, 3))

    @classmethod
    def direction(cls, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def noise(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.empty(shape, device=generator.device).uniform_(-1, 1, generator=generator)

    def shrink(self, change: Tensor) -> Tensor:
        eps = per_image(self.eps) if isinstance(self.eps, Tensor) else self.eps
        return change.clamp(-eps, eps)

    def round(self, images: Tensor, clean: Tensor) -> Tensor:
        # The allowance keeps a level that float32 puts a hair outside the budget.
        low, high = ((clean - self.eps) * LEVELS - 1e-4).ceil(), ((clean + self.eps) * LEVELS + 1e-4).floor()
        return (images * LEVELS).round().clamp(low, high).clamp(0, LEVELS) / LEVELS

    @classmethod
    def format(cls, size: float, *, roughly: bool = False) -> str:
        return f"{size * LEVELS:.1f}/{LEVELS}" if roughly else format_size(size)


class L2(Ball):
    """The change has a Euclidean length of `eps` at most."""

    norm, title, aliases, standard_eps = "l2", "L2", ("2",), 0.5

    @classmethod
    def size(cls, change: Tensor) -> Tensor:
        # More accurate in float32 than torch.linalg.norm.
        return change.square().sum((1, 2, 3)).sqrt()

    @classmethod
    def direction(cls, gradient: Tensor) -> Tensor:
        # Scaled first, since the square of a tiny gradient underflows.
        gradient = gradient / per_image(Linf.size(gradient).clamp_min(1e-37))
        return gradient / per_image(cls.size(gradient).clamp_min(1))

    def noise(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        noise = torch.randn(shape, generator=generator, device=generator.device)
        radius = torch.rand(len(noise), generator=generator, device=generator.device)
        return self.direction(noise) * per_image(radius)

    def shrink(self, change: Tensor) -> Tensor:
        # Slightly inside, so that float32 rounding never crosses the budget and shrinking twice changes nothing.
        size = self.size(change)
        return change * per_image(torch.where(size > self.eps * (1 - 1e-6), self.eps * (1 - 3e-6) / size, 1.0))
