"""Threat models under which few pixels change, and by much."""

import torch
from torch import Tensor

from traso.errors import InputError
from traso.threats.balls import Ball
from traso.threats.threat import SLACK, Threat, per_image

_BISECTIONS = 20


def _against_rank(gradient: Tensor, rank: float | Tensor) -> Tensor:
    """Scale each gradient so that its entry of that rank, by size, is 1."""
    sizes = gradient.abs().flatten(1)
    places = torch.as_tensor(rank, device=sizes.device).expand(len(sizes)).clamp(0, sizes.shape[1] - 1).long()
    largest = sizes.topk(max(places.tolist(), default=0) + 1).values
    # Most entries may be zero.
    return gradient / per_image(largest.gather(1, places[:, None]).maximum(largest[:, :1] / 100).clamp_min(1e-37))


def gain_of_pixels(images: Tensor, clean: Tensor) -> Tensor:
    """How much nearer to `images` each pixel comes, in squared distance, if it may change. One channel."""
    return ((images - clean).square() - (images - images.clamp(0, 1)).square()).sum(1, keepdim=True)


class L1(Ball):
    """The changes to all values add up to `eps` at most."""

    norm, title, aliases, standard_eps, is_sparse = "l1", "L1", ("1",), 12.0, True

    @classmethod
    def size(cls, change: Tensor) -> Tensor:
        return change.abs().sum((1, 2, 3))

    @classmethod
    def direction(cls, gradient: Tensor) -> Tensor:
        largest = gradient * (gradient.abs() == gradient.abs().amax((1, 2, 3), keepdim=True))
        return largest / per_image(cls.size(largest).clamp_min(1e-37))

    def noise(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        # A high power leaves a few large entries, as examples have.
        noise = torch.randn(shape, generator=generator, device=generator.device) ** 7
        return noise / per_image(self.size(noise))

    def shrink(self, change: Tensor) -> Tensor:
        return self._thresholded(change, change.abs())

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Project onto the ball within [0, 1]. Shrinking and then clamping would leave some of the budget unused."""
        room = (images.clamp(0, 1) - clean).abs()
        return self._thresholded(images - clean, room).add_(clean).clamp_(0, 1)

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        # A step of `eps` moves the entries that compete for the budget by the pixel range, or by a budget under that.
        stride = torch.as_tensor(size / torch.as_tensor(self.eps).clamp_min(1)).to(images)
        return self.project(images + per_image(stride) * _against_rank(gradient, 2 * self.eps), clean)

    def _thresholded(self, change: Tensor, room: Tensor) -> Tensor:
        """Take from each entry the least amount that meets the budget, and keep it within its room."""
        sizes, room = change.abs().flatten(1), room.flatten(1)
        # Slightly inside, so that float32 rounding never crosses the budget and projecting twice changes nothing.
        fits, budget = room.sum(1) <= self.eps * (1 - 2e-6), self.eps * (1 - 2e-5)
        low, high = torch.zeros_like(sizes[:, 0]), sizes.amax(1)

        def left_by(threshold: Tensor) -> Tensor:
            return (sizes - threshold[:, None]).clamp_min_(0).minimum(room)

        for _ in range(_BISECTIONS):
            is_enough = left_by(middle := (low + high) / 2).sum(1) <= budget
            low, high = low.where(is_enough, middle), middle.where(is_enough, high)
        return left_by(high.masked_fill(fits, 0)).view_as(change).copysign(change)


class L0(Threat):
    """At most `eps` pixels change, each in any way in all its channels."""

    norm, title, aliases, standard_eps, is_sparse = "l0", "L0", ("0",), 10.0, True
    least_8_bit_eps = 1 - SLACK

    def check_fits(self, shape: tuple[int, ...]) -> None:
        if self.bounded and self.eps > shape[1] * shape[2]:
            raise InputError(f"{self} asks for more pixels than an image of {shape[1]}×{shape[2]} has.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images != clean).any(1).sum((1, 2)).float()

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        gains = gain_of_pixels(images, clean).flatten(1)
        counts = torch.as_tensor(self.eps + SLACK).to(gains).expand(len(gains)).clamp_max(gains.shape[1]).floor()
        best = gains.topk(int(max(counts.tolist(), default=0))).indices
        kept = torch.arange(1, best.shape[1] + 1, device=gains.device) <= counts[:, None]
        chosen = torch.zeros_like(gains, dtype=torch.bool).scatter_(1, best, kept)
        return torch.where(chosen.view_as(clean[:, :1]), images.clamp(0, 1), clean)

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(clean.shape, generator=generator, device=generator.device).to(clean)
        return self.project(clean + noise**3, clean)

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        stride = torch.as_tensor(size / torch.as_tensor(self.eps).clamp_min(SLACK)).to(images)
        return self.project(images + per_image(stride) * _against_rank(gradient, self.eps * clean.shape[1]), clean)
