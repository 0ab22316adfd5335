"""Noise that follows from each image's own pixels, so that it is the same in any batch and on any device."""

import torch
from torch import Tensor

from traso.quantiles import normal_quantile, poisson_quantile

_MASK = 0xFFFFFFFF
_BITS = 23


def noise(images: Tensor, variant: str, strength: float) -> Tensor:
    """Add noise. `strength` is a standard deviation, or the share of pixels for salt and pepper."""
    images = images.detach()
    draws = uniform_from(images)
    if variant == "poisson":
        return (poisson_quantile(images / strength**2, draws) * strength**2).clamp(0, 1)
    if variant in ("gaussian", "speckle"):
        return (images + strength * normal_quantile(draws) * (images if variant == "speckle" else 1)).clamp(0, 1)
    draws = draws[:, :1] / strength
    return torch.where(draws < 1, draws < {"salt": 1.0, "pepper": 0.0, "salt-pepper": 0.5}[variant], images)


def dither(images: Tensor, variant: str, strength: float) -> Tensor:
    """Move each value up or down by `strength`, or by less near black and white, so that the opposite move fits too."""
    images = images.detach()
    return images + (uniform_from(images) - 0.5).sign() * torch.minimum(images, 1 - images).clamp_max(strength)


def uniform_from(images: Tensor) -> Tensor:
    """A value in (0, 1) for each pixel: a hash of its place and of the whole 8-bit image."""
    places = _scrambled(torch.arange(1, images[0].numel() + 1, device=images.device))
    keys = ((images.flatten(1) * 255).round().long() * places).sum(1, keepdim=True)
    bits = _scrambled((_scrambled(keys & _MASK) + places) & _MASK) >> (32 - _BITS)
    return ((bits + 0.5) / 2**_BITS).view(images.shape)


def _scrambled(values: Tensor) -> Tensor:
    """A one-to-one mixing of 32-bit numbers. The products stay within int64."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _MASK
    return values ^ (values >> 16)
