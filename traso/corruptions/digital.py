"""Low contrast, warping, low resolution and compression."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from traso.corruptions.draws import Draws
from traso.corruptions.filters import gaussian_blur
from traso.data.compression import compressed
from traso.data.pixels import as_array, as_bytes, as_float


def contrast(images: Tensor, draws: Draws, factor: float) -> Tensor:
    return factor * images + (1 - factor) * images.mean((2, 3), keepdim=True)


def elastic_transform(images: Tensor, draws: Draws, jitter: float, strength: float, sigma: float) -> Tensor:
    """Warp by an affine map that moves three points by up to `jitter` pixels, and then by a smooth random field."""
    height, width = images.shape[2:]
    if jitter:
        # The points are corners of a square around the centre, whose half side is the unit here.
        unit = max(1, min(height, width) // 3)
        down, across = ((torch.arange(side, device=images.device) - side // 2) / unit for side in (height, width))
        first, second, third = draws.uniform(3, 2, 1, 1, low=-jitter / 2, high=jitter / 2).unbind(1)
        images = _warped(images, first + third + (second - third) * across + (first - second) * down[:, None])
    field = draws.uniform(2, height, width, low=-strength, high=strength)
    return _warped(images, gaussian_blur(field, sigma, "symmetric"))


def _warped(images: Tensor, shifts: Tensor) -> Tensor:
    """Take each pixel from so many pixels across and down. Outside is a mirror image."""
    height, width = images.shape[2:]
    across, down = (torch.arange(side, device=images.device) + 0.5 for side in (width, height))
    grid = torch.stack([(across + shifts[:, 0]) / width, (down[:, None] + shifts[:, 1]) / height], 3)
    return F.grid_sample(images, 2 * grid - 1, padding_mode="reflection", align_corners=False)


def pixelate(images: Tensor, draws: Draws, scale: float) -> Tensor:
    """Give each pixel the mean of its cell, in a grid that is coarser by `scale`."""
    down, across = (
        (2 * torch.arange(side, device=images.device) + 1) * max(1, int(side * scale)) // (2 * side)
        for side in images.shape[2:]
    )
    # Sums of whole levels are exact in any order, and many means lie halfway between two levels.
    levels, cells = (images * 255).round_().flatten(2), (down[:, None] * images.shape[3] + across).flatten()
    sums = torch.zeros_like(levels).scatter_add_(2, cells.expand_as(levels), levels)
    return (sums.gather(2, cells.expand_as(levels)) / (255 * cells.bincount()[cells])).view(images.shape)


def jpeg_compression(images: Tensor, draws: Draws, quality: float) -> Tensor:
    saved = np.stack([compressed(image, "JPEG", quality) for image in as_bytes(as_array(images))])
    return as_float(torch.from_numpy(saved).to(images.device))
