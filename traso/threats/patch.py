"""A sticker: a square of any content, anywhere."""

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.errors import InputError
from traso.threats.sparse import gain_of_pixels
from traso.threats.threat import SLACK, Threat, per_image


class Patch(Threat):
    """The pixels in one square with a side of `eps` change in any way."""

    norm, title, standard_eps, least_8_bit_eps = "patch", "patch", 5.0, 1 - SLACK

    def check_fits(self, shape: tuple[int, ...]) -> None:
        if self.eps > min(shape[1:]):
            raise InputError(f"A patch of {self.eps:g} pixels a side does not fit an image of {shape[1]}×{shape[2]}.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        changed = (images != clean).any(1)
        return torch.maximum(_span(changed.any(1)), _span(changed.any(2))).float()

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        # Each changed pixel counts a little, so that an allowed image stays as it is, however faint its change.
        worth = _exact(gain_of_pixels(images, clean)) + 1e-6 * _exact((images != clean).any(1, keepdim=True))
        return torch.where(self._best_square(worth, clean), images.clamp(0, 1), clean)

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.rand(clean.shape, generator=generator, device=generator.device).to(clean)
        places = self.totals(noise[:, :1]).flatten(1).shape[1]
        place = torch.randint(places, (len(clean),), generator=generator, device=generator.device)
        return torch.where(self.square_at(place.to(clean.device), clean), noise, clean)

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Step within the present square. Without one, take that in which the gradient promises most."""
        promise, changed = _exact(self.promise(gradient, clean)), _exact((images != clean).any(1, keepdim=True))
        square = self._best_square(promise + changed * (1 + promise.sum((1, 2, 3), keepdim=True)), clean)
        stride = per_image(torch.as_tensor(size / max(self.eps, SLACK)).to(images))
        return torch.where(square, (images + stride * gradient.sign()).clamp(0, 1), clean)

    @staticmethod
    def promise(gradient: Tensor, clean: Tensor) -> Tensor:
        """What each pixel would gain at its best colour, if the model were linear. One channel."""
        return (gradient * ((gradient > 0).to(clean) - clean)).sum(1, keepdim=True)

    def totals(self, worth: Tensor) -> Tensor:
        """Sum a map of one channel over the square at each place."""
        side = self._side(worth)
        sums = F.pad(worth.cumsum(2).cumsum(3), (1, 0, 1, 0))
        rows = sums[:, :, side:] - sums[:, :, : sums.shape[2] - side]
        return rows[..., side:] - rows[..., : rows.shape[3] - side]

    def square_at(self, places: Tensor, like: Tensor) -> Tensor:
        """A mask for each image. `places` count along the rows of `totals`."""
        side, across = self._side(like), like.shape[3] - self._side(like) + 1
        rows, columns = (
            torch.arange(size, device=like.device) - first[:, None]
            for size, first in zip(like.shape[2:], (places // across, places % across), strict=True)
        )
        return ((rows >= 0) & (rows < side))[:, None, :, None] & ((columns >= 0) & (columns < side))[:, None, None]

    def _best_square(self, worth: Tensor, like: Tensor) -> Tensor:
        return self.square_at(self.totals(worth).flatten(1).argmax(1).to(like.device), like)

    def _side(self, images: Tensor) -> int:
        return int(min(self.eps + SLACK, *images.shape[2:]))


def _span(marks: Tensor) -> Tensor:
    """For each row, the length from its first mark to its last."""
    return ((marks.cumsum(1) > 0) & (marks.flip(1).cumsum(1).flip(1) > 0)).sum(1)


def _exact(worth: Tensor) -> Tensor:
    # Running sums over an image lose a small gain in float32, and not every device has float64.
    return worth.cpu().double()
