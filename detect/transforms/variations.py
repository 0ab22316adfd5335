"""Harmless changes: what cameras, codecs and upload pipelines do to an image on its way to the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from traso.data.compression import compressed
from traso.data.images import Images
from traso.data.pixels import Array, as_array, as_bytes, as_float, pixel_keys
from traso.errors import look_up
from traso.seeds import derive_seed

_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


@dataclass(frozen=True)
class Variation:
    # Of one CHW image of bytes, a strength and a random stream. The result is in levels, not yet rounded or clipped.
    apply: Callable[[Array, float, np.random.Generator], Array]
    strengths: tuple[float, float]  # each image's is drawn evenly between these
    meaning: str  # of a strength

    def __str__(self) -> str:
        return f"{self.meaning} {self.strengths[0]:g} to {self.strengths[1]:g}"


def _noise(image: Array, deviation: float, random: np.random.Generator) -> Array:
    return image + deviation * random.standard_normal(image.shape, np.float32)


def _saved(codec: str, image: Array, quality: float, random: np.random.Generator) -> Array:
    return compressed(image, codec, quality)


def _resized(image: Array, factor: float, random: np.random.Generator) -> Array:
    """Resize by a factor and back, with one of the usual filters."""
    size, resample = (image.shape[2], image.shape[1]), _FILTERS[random.integers(len(_FILTERS))]
    between = (max(1, round(factor * size[0])), max(1, round(factor * size[1])))
    return np.stack([Image.fromarray(plane).resize(between, resample).resize(size, resample) for plane in image])


def _sharpened(image: Array, amount: float, random: np.random.Generator) -> Array:
    """An unsharp mask with a radius of one pixel."""
    levels = image.astype(np.float32)
    return levels + amount * (levels - ndimage.gaussian_filter(levels, (0, 1, 1), mode="nearest"))


def _exposed(image: Array, gain: float, random: np.random.Generator) -> Array:
    return image * np.float32(gain)


VARIATIONS = {
    "noise": Variation(_noise, (1, 7), "standard deviation, in levels of 255,"),
    "jpeg": Variation(partial(_saved, "JPEG"), (65, 95), "quality"),
    "webp": Variation(partial(_saved, "WEBP"), (65, 95), "quality"),
    "resize": Variation(_resized, (0.65, 1.25), "there and back, by a factor of"),
    "sharpen": Variation(_sharpened, (0.2, 1), "amount"),
    "exposure": Variation(_exposed, (0.7, 1.3), "gain"),
}


def vary(images: Images | Tensor, kind: str, seed: int = 0, strength: float | None = None) -> Tensor:
    """Apply a harmless change, and return float32 NCHW pixels that an 8-bit file could hold.

    All draws follow from the image's own pixels and the seed, so no batch, order or device changes the result.

    Args:
        images: Or their NCHW pixels, whose device the result keeps.
        kind: A key of `VARIATIONS`.
        seed: Another gives each image another strength, and other noise.
        strength: One for all images, in place of a draw for each.
    """
    variation = look_up(kind, VARIATIONS, "harmless change")
    pixels = images.read() if isinstance(images, Images) else images
    levels = as_bytes(as_array(pixels))
    changed = np.empty(levels.shape, np.uint8)
    for row, key in enumerate(pixel_keys(levels).view(np.uint64).tolist()):
        random = np.random.default_rng([key, derive_seed(seed, kind)])
        drawn = random.uniform(*variation.strengths)
        image = variation.apply(levels[row], drawn if strength is None else strength, random)
        changed[row] = np.rint(image).clip(0, 255)
    return as_float(torch.from_numpy(changed).to(pixels.device))
