"""Blur: out of focus, through frosted glass, in motion, and zooming in."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from traso.corruptions.draws import Draws
from traso.corruptions.filters import correlate, enlarged, gaussian_blur, gaussian_kernel, streak

# Each doubles the longest chain of copies that is followed. About one chain in a million is longer than 16.
_JUMPS = 4


def defocus_blur(images: Tensor, draws: Draws, radius: float, softness: float) -> Tensor:
    """Average over a disk, whose edge is blurred by a deviation of `softness`."""
    offsets = torch.arange(-int(radius), int(radius) + 1) ** 2
    disk = (offsets[:, None] + offsets <= radius**2).float()
    kernel = F.conv2d(disk[None], gaussian_kernel(softness, 1)[None, None], padding=2)[0]
    return correlate(images, kernel / kernel.sum(), "reflect")


def glass_blur(images: Tensor, draws: Draws, sigma: float, reach: float, rounds: float) -> Tensor:
    """Blur, give each pixel the colour of one within `reach`, and blur again."""
    pixels = gaussian_blur(images, sigma).flatten(2)
    for _ in range(round(rounds)):
        sources = _scattered(draws, images.shape[2], images.shape[3], round(reach))
        pixels = pixels.gather(2, sources[:, None].expand_as(pixels))
    return gaussian_blur(pixels.view(images.shape), sigma)


def _scattered(draws: Draws, height: int, width: int, reach: int) -> Tensor:
    """Find the pixel whose colour each pixel ends up with.

    The method goes from the last pixel to the first, so one may copy a later one that is a copy already.
    Pointer jumping follows those chains for all pixels at once.
    """
    down, across = draws.uniform(2, height, width, low=-reach, high=reach).floor_().clamp_(max=reach - 1).unbind(1)
    places = torch.arange(height * width, device=draws.device)
    inside = places.new_zeros(height, width)
    inside[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = 1
    sources = places + ((down * width + across).long() * inside).flatten(1)
    last_copy = sources.maximum(places)
    for _ in range(_JUMPS if reach > 1 else 0):
        last_copy = last_copy.gather(1, last_copy)
    return sources.gather(1, last_copy)


def motion_blur(images: Tensor, draws: Draws, length: float, sigma: float) -> Tensor:
    return streak(images, draws.uniform(low=-45, high=45), length, sigma)


def zoom_blur(images: Tensor, draws: Draws, zoom: float, frames: float) -> Tensor:
    """Average the image with so many frames of a zoom into its centre."""
    size, total = images.shape[2:], images.clone()
    for factor in np.linspace(1, zoom, round(frames)).tolist():
        height, width = (math.ceil(side / factor) for side in size)
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        total += enlarged(images[:, :, top : top + height, left : left + width], factor, size)
    return total / (round(frames) + 1)
