"""Raw pixels: checked, converted and hashed in one way everywhere."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from traso.callbacks import Progress, no_progress
from traso.errors import InputError

Array = NDArray[Any]
PixelRange = tuple[float, float]  # the values of black and of white
_ROUNDING = 1e-5
_PIECE_VALUES = 1 << 21
_NEAR_BLACK = 31


class RangeError(ValueError):
    """Values of which it is not known what is black and what is white."""

    def __init__(self, problem: str, example: str) -> None:
        super().__init__(problem)
        self.example = example  # of a range that holds them


class Stack(Protocol):
    """Images in one array, in memory or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: Any, /) -> Array: ...


class Pixels:
    """A stack that is checked piece by piece, and read as NCHW: uint8, or float32 in [0, 1]."""

    def __init__(self, stack: Stack, *, channels_last: bool = False, pixel_range: PixelRange | None = None) -> None:
        if len(stack.shape) not in (3, 4) or 0 in stack.shape:
            raise InputError(f"Expected one or more images of shape (N, C, H, W), got {stack.shape}.")
        if stack.dtype.kind not in "biuf":
            raise InputError(f"Expected images of numbers, got {stack.dtype}.")
        self._stack, self._channels_last, self._range = stack, channels_last, pixel_range
        self._as_bytes = pixel_range is None and (stack.dtype == np.uint8 or self._span_bytes())
        self.shape = (stack.shape[0], *self[:1].shape[1:])

    def __len__(self) -> int:
        return self._stack.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        images = scaled(self._stack[rows], self._range) if self._range else self._stack[rows]
        if images.ndim == 3:
            images = images[:, None]
        elif self._channels_last:
            images = images.transpose(0, 3, 1, 2)
        images = images.astype(np.uint8 if self._as_bytes else np.float32, order="C", copy=False)
        return images if self._as_bytes else images.clip(0, 1)

    def keys(self, progress: Progress = no_progress) -> Array:
        found = []
        for rows in self._pieces():
            found.append(pixel_keys(self[rows]))
            progress("reading images", min(rows.stop, len(self)), len(self))
        return np.concatenate(found)

    def check_filled(self) -> None:
        """Refuse whole numbers that all stay near black, such as 0 and 1, or the 0 to 16 of scanned digits."""
        if not self._as_bytes:
            return
        high = 0
        for rows in self._pieces():
            if (high := max(high, int(self[rows].max()))) > _NEAR_BLACK:
                return
        if high:
            raise RangeError(f"their values are whole numbers that only reach {high}", f"0,{high}, or 0,255 if dark")

    def _pieces(self) -> Iterator[slice]:
        count = max(1, _PIECE_VALUES // math.prod(self._stack.shape[1:]))
        return (slice(start, start + count) for start in range(0, len(self), count))

    def _span_bytes(self) -> bool:
        """Whether they are whole numbers up to 255, and not in [0, 1]. One dark piece cannot tell."""
        ranges = np.array([(piece.min(), piece.max()) for piece in map(self._stack.__getitem__, self._pieces())], float)
        low, high = ranges.min(), ranges.max()
        if np.isnan(low):
            raise InputError("The images contain NaN. Remove or repair those images.")
        if low >= -_ROUNDING and high <= 1 + _ROUNDING:
            return False
        if low >= 0 and high <= 255 and not any((self._stack[rows] % 1).any() for rows in self._pieces()):
            return True
        raise InputError(
            f"Pixels must be raw, in [0, 1] or whole numbers up to 255, but these span {low:.3g} to {high:.3g}. "
            "If they are normalised, give the raw images, and put --mean and --std on the model. "
            "If they are raw, scale them to [0, 1], as import-data --pixel-range BLACK,WHITE does."
        )


def scaled(values: Array, pixel_range: PixelRange) -> Array:
    """Scale to [0, 1]. Nothing is clipped: a value outside the range shows that the range is wrong."""
    (black, white), low, high = pixel_range, values.min(), values.max()
    if not np.isfinite([low, high]).all():
        raise InputError("The pixels contain NaN or infinity. Remove or repair those images.")
    margin = _ROUNDING * (white - black) * (values.dtype.kind == "f")
    if low < black - margin or high > white + margin:
        example = likely_range(min(low, black), max(high, white))
        raise RangeError(f"values from {low:g} to {high:g} are not within {black:g} to {white:g}", example)
    return ((values.astype(np.float64) - black) / (white - black)).clip(0, 1)


def likely_range(low: float, high: float) -> str:
    """A usual range that holds these values, as --pixel-range takes it."""
    tops = (2**bits - 1 for bits in (1, 8, 10, 12, 14, 16, 32))
    if low >= 0 and (top := next((top for top in tops if top >= high), None)):
        return f"0,{top}"
    return f"{np.floor(low):.0f},{np.ceil(high):.0f}"


def as_array(values: Tensor | Array) -> Array:
    if not torch.is_tensor(values):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def as_float(pixels: Tensor) -> Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels


def as_bytes(pixels: Array) -> Array:
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def pixel_keys(images: Array) -> Array:
    """A 64-bit hash of each CHW image, the same whether its pixels come as bytes or as floats."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in as_bytes(images))
    return np.frombuffer(b"".join(digests), dtype="<i8").copy()
