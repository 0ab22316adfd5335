"""Image files of more than 8 bits a value, brought to 8."""

import re
from dataclasses import dataclass

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from traso.data.pixels import Array, PixelRange, RangeError, likely_range, scaled

_TOP = 65535
_SIGNED, _WHITE_IS_ZERO = 2, 0


@dataclass(frozen=True)
class Depth:
    """What a file's header says about its values."""

    top: int | None  # the greatest that it can hold; None for signed and float values, which have no black or white
    inverted: bool = False
    stretched: bool = False  # Pillow has scaled it from `top` already, as it does with PPM

    @classmethod
    def of(cls, image: Image.Image) -> Depth | None:
        """Read the depth, or None for 8 bits or fewer. Ask before loading, which forgets how it was stored."""
        tags = getattr(image, "tag_v2", {})
        bits = max(tags.get(BITSPERSAMPLE, (0,)))
        layout = next((tile[3] for tile in getattr(image, "tile", ())), "")
        # Pillow inverts such a file only if it has 8 bits or fewer.
        inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
        if image.mode == "F" or _SIGNED in tags.get(SAMPLEFORMAT, ()):
            return cls(None, inverted)
        if bits > 8:
            return cls(2**bits - 1, inverted)
        if image.format == "PPM" and isinstance(layout, tuple) and layout[-1] > 255:
            return cls(layout[-1], stretched=layout[-1] != _TOP)
        return cls(_TOP) if image.mode.startswith("I") or re.search(";16[BLN]", str(layout)) else None


def to_8_bits(image: Image.Image, depth: Depth, content: bytes | None, pixel_range: PixelRange | None) -> Image.Image:
    """Scale by `pixel_range`, else by the file's own depth. `content` is the file, if there is one."""
    if len(image.getbands()) > 1 and pixel_range is None:
        # Of colour, Pillow keeps the high byte, which is right if the values fill their depth.
        colour = image.convert("RGB")
        if not depth.stretched and np.asarray(colour).max() < 64:
            _check_filled(_colour_values(content), depth)
        return colour
    values = _colour_values(content) if len(image.getbands()) > 1 else _grey_values(image, depth)
    if pixel_range is None:
        pixel_range = (0, _check_filled(values, depth))
    pixels = np.rint(scaled(values, pixel_range) * 255).astype(np.uint8)
    return Image.fromarray(255 - pixels if depth.inverted else pixels)


def _check_filled(values: Array, depth: Depth) -> int:
    """The value of white. Cameras and scanners put 10 to 14 bits into 16, and the file does not say so."""
    low, high = values.min(), values.max()
    if depth.top is None:
        raise RangeError(f"its values are signed or floats, from {low:g} to {high:g}", likely_range(low, high))
    # Multiples of 257 are 8 bits that were widened to 16.
    if depth.top >= _TOP and 0 < high <= depth.top // 4 and (depth.top > _TOP or (values % 257).any()):
        raise RangeError(
            f"it has {depth.top.bit_length()} bits, and its values only span {low} to {high}",
            f"{likely_range(low, high)}, or 0,{depth.top} for a dark image",
        )
    return depth.top


def _grey_values(image: Image.Image, depth: Depth) -> Array:
    values = np.asarray(image)
    if depth.stretched and depth.top:
        return np.rint(values * (depth.top / _TOP))
    # Pillow hands these two over with the wrong sign.
    if image.mode == "L":
        return values.view(np.int8)
    return values.view(np.uint32) if depth.top == 2**32 - 1 else values


def _colour_values(content: bytes | None) -> Array:
    import cv2

    if content is None:
        raise ValueError("Pillow keeps only 8 of its 16 bits of colour, so its path or its bytes are needed")
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its 16 bits of colour cannot be decoded")
    return values[..., 2::-1]
