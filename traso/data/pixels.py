"""Raw pixels: checked, converted and hashed in one way everywhere."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from traso.errors import InputError

Array = NDArray[Any]
_ROUNDING = 1e-5


def checked_pixels(images: Array) -> Array:
    """NCHW images as uint8, or as float32 in [0, 1]."""
    if images.ndim != 4 or 0 in images.shape:
        raise InputError(f"Expected one or more images of shape (N, C, H, W), got {images.shape}.")
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "biuf":
        raise InputError(f"Expected images of numbers, got {images.dtype}.")
    low, high = float(images.min()), float(images.max())
    if np.isnan(low):
        raise InputError("The images contain NaN. Remove or repair those images.")
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return np.clip(images.astype(np.float32, copy=False), 0, 1)
    if low >= 0 and high <= 255 and np.array_equal(images, as_bytes := images.astype(np.uint8)):
        return as_bytes
    raise InputError(
        f"Pixels must be raw, in [0, 1] or whole numbers up to 255, but these span {low:.3g} to {high:.3g}. "
        "If they are normalised, give the raw images, and put --mean and --std on the model."
    )


def as_float(pixels: Tensor) -> Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels


def pixel_keys(images: Array) -> Array:
    """A 64-bit hash of each CHW image, the same whether its pixels come as bytes or as floats."""

    def key(image: Array) -> bytes:
        levels = image if image.dtype == np.uint8 else np.rint(image * 255).astype(np.uint8)
        return hashlib.sha256(levels.tobytes()).digest()[:8]

    return np.frombuffer(b"".join(map(key, images)), dtype="<i8").copy()
