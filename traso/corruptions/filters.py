"""The linear filters that the corruptions share."""

import math
from typing import Literal

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

Border = Literal["edge", "reflect", "symmetric"]  # as NumPy pads
# Deviations past which a bell has no weight that 8 bits would show.
_REACH = 4


def correlate(images: Tensor, kernel: Tensor, border: Border) -> Tensor:
    """Filter by a square kernel of odd side, or by one for each image, of shape (N, 1, side, side).

    The FFT costs the same for any kernel. The padding may be wider than the image, which `F.pad` refuses.
    """
    (height, width), margin = images.shape[2:], kernel.shape[-1] // 2
    if not margin:
        return images
    for axis, length in ((3, width), (2, height)):
        after = scipy.fft.next_fast_len(length + 2 * margin, real=True) - length - margin
        places = torch.from_numpy(np.pad(np.arange(length), (margin, after), border)).to(images.device)
        images = images.gather(
            axis, places.view(-1, *[1] * (3 - axis)).expand(*images.shape[:axis], -1, *images.shape[axis + 1 :])
        )
    size = images.shape[2:]
    spectrum = torch.fft.rfft2(images) * torch.fft.rfft2(kernel.to(images.device), size).conj()
    return torch.fft.irfft2(spectrum, size)[:, :, :height, :width]


def gaussian_kernel(sigma: float, margin: int | None = None) -> Tensor:
    margin = round(_REACH * sigma) if margin is None else margin
    weights = _bell(torch.arange(-margin, margin + 1), sigma) if margin else torch.ones(1)
    return weights.outer(weights)


def gaussian_blur(images: Tensor, sigma: float, border: Border = "edge") -> Tensor:
    return correlate(images, gaussian_kernel(sigma), border)


def streak(images: Tensor, degrees: Tensor, length: float, sigma: float) -> Tensor:
    """Smear each image along its own direction, to one side, by weights that fall as a bell."""
    margin = min(round(length), math.ceil(_REACH * sigma))
    steps, angles, side = torch.arange(margin + 1), degrees.cpu().deg2rad()[:, None], 2 * margin + 1
    down, across = ((steps * part).round().long() + margin for part in (angles.sin(), angles.cos()))
    weights = _bell(steps, sigma).expand(len(images), -1)
    kernels = torch.zeros(len(images), side * side).scatter_add_(1, down * side + across, weights)
    return correlate(images, kernels.view(-1, 1, side, side), "edge")


def enlarged(images: Tensor, factor: float, size: torch.Size) -> Tensor:
    """Stretch by a factor, and cut to `size` what rounding left over."""
    whole = [round(side * factor) for side in images.shape[2:]]
    return F.interpolate(images, whole, mode="bilinear", align_corners=True)[:, :, : size[0], : size[1]]


def _bell(offsets: Tensor, sigma: float) -> Tensor:
    return (-0.5 * (offsets / sigma) ** 2).softmax(0)
