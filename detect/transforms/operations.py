"""The image transformations that draw nothing. Each takes NCHW images in [0, 1], a variant and a strength."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_DCT_BLOCK = 8
_LUMA = (0.299, 0.587, 0.114)
# Grain fainter than this gets a smaller step, or float32's rounding would decide its sign.
_FAINT = 1e-4


def smooth(images: Tensor, variant: str, strength: float) -> Tensor:
    """A filter over a square window of side `strength`, with the edge pixels repeated."""
    side = int(strength)
    padded = F.pad(images, (side // 2, (side - 1) // 2) * 2, mode="replicate")
    if variant in ("maximum", "minimum"):
        sign = 1 if variant == "maximum" else -1
        return sign * F.max_pool2d(sign * padded, side, 1)
    if variant == "median" and side == 2:
        return _upper_median_of_four(padded)
    windows = padded.unfold(2, side, 1).unfold(3, side, 1).flatten(4)
    if variant == "median":
        return windows.kthvalue(side * side // 2 + 1, 4).values
    offsets = torch.arange(side, device=images.device) - (side - 1) / 2
    bell = torch.exp(-0.5 * (offsets / (side / 4)) ** 2) if variant == "gaussian" else torch.ones_like(offsets)
    return (windows * (bell.outer(bell) / bell.sum() ** 2).flatten()).sum(4).clamp(0, 1)


def degrain(images: Tensor, variant: str, strength: float) -> Tensor:
    """Step by `strength` against the finest grain in colour, or in a grey image's brightness.

    The step's size does not follow the grain's, so noise does not make it larger. It moves the output most where the
    grain follows the model's gradient, as an attack's does.
    """
    grain = images = images.detach()
    for _ in range(2):
        padded = F.pad(grain, (1,) * 4, mode="replicate")
        across = padded[..., :-2] + 2 * padded[..., 1:-1] + padded[..., 2:]
        grain = grain - (across[:, :, :-2] + 2 * across[:, :, 1:-1] + across[:, :, 2:]) / 16
    if images.shape[1] == len(_LUMA):
        grain = grain - (grain * grain.new_tensor(_LUMA).view(-1, 1, 1)).sum(1, keepdim=True)
    return (images - strength * (grain / _FAINT).clamp(-1, 1)).clamp(0, 1)


def _upper_median_of_four(padded: Tensor) -> Tensor:
    """By comparisons, since `kthvalue` can take longer than a small model's pass."""
    high, low = (pick(padded[..., 1:], padded[..., :-1]) for pick in (torch.maximum, torch.minimum))
    return high[:, :, 1:].minimum(high[:, :, :-1]).maximum(low[:, :, 1:].maximum(low[:, :, :-1]))


def bit_depth(images: Tensor, variant: str, strength: float) -> Tensor:
    levels = 2 ** int(strength) - 1
    return (images * levels).round() / levels


def compress(images: Tensor, variant: str, strength: float) -> Tensor:
    """Keep the lowest share `strength` of the DCT coefficients in each 8×8 block, in JPEG's order of frequency."""
    side, (height, width) = _DCT_BLOCK, images.shape[2:]
    index = torch.arange(side, dtype=torch.float64)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / side) * math.sqrt(2 / side)
    basis[0] /= math.sqrt(2)
    lowest = (index[:, None] + index).flatten().argsort(stable=True)[: max(1, round(strength * side**2))]
    kept = torch.kron(basis, basis)[lowest]
    padded = F.pad(images, (0, -width % side, 0, -height % side), mode="replicate")
    blocks = F.pixel_unshuffle(padded[:, :, None], side)
    filtered = torch.einsum("ij,ncjhw->ncihw", (kept.T @ kept).float().to(images.device), blocks)
    return F.pixel_shuffle(filtered, side)[:, :, 0, :height, :width].clamp(0, 1)


def translate(images: Tensor, variant: str, strength: float) -> Tensor:
    right, down = {"down": (0, 1), "up": (0, -1), "right": (1, 0), "left": (-1, 0)}[variant]
    (height, width), shift = images.shape[2:], int(strength)
    top, left = shift * (1 - down), shift * (1 - right)
    return F.pad(images, (shift,) * 4)[:, :, top : top + height, left : left + width]


def flip(images: Tensor, variant: str, strength: float) -> Tensor:
    return images.flip(3 if variant == "horizontal" else 2)


def rotate(images: Tensor, variant: str, strength: float) -> Tensor:
    """Rotate anticlockwise by `strength` degrees."""
    cosine, sine = math.cos(math.radians(strength)), math.sin(math.radians(strength))
    return _warp(images, cosine, -sine, sine, cosine)


def shear(images: Tensor, variant: str, strength: float) -> Tensor:
    return _warp(images, 1, strength, 0, 1) if variant == "horizontal" else _warp(images, 1, 0, strength, 1)


def scale(images: Tensor, variant: str, strength: float) -> Tensor:
    """Zoom about the centre, keeping the size."""
    return _warp(images, 1 / strength, 0, 0, 1 / strength)


def _warp(images: Tensor, xx: float, xy: float, yx: float, yy: float) -> Tensor:
    """Take the pixel at (x, y) from (xx·x + xy·y, yx·x + yy·y), measured from the centre. Outside is black."""
    if images.is_mps and images.requires_grad:
        # Not every release of torch has this backward pass on MPS.
        return _warp(images.cpu(), xx, xy, yx, yy).to(images.device)
    aspect = images.shape[2] / images.shape[3]
    matrix = images.new_tensor([[[xx, xy * aspect, 0], [yx / aspect, yy, 0]]])
    grid = F.affine_grid(matrix, [1, *images.shape[1:]], align_corners=False)
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False).clamp(0, 1)
