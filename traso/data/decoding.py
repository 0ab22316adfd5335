"""From an image file to the pixels that a model takes."""

import io
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from traso.data.dataset import Files
from traso.data.pixels import Array
from traso.errors import InputError, first_line

T = TypeVar("T")
SUFFIXES = (".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
UNREAD_SUFFIXES = (".heic", ".heif", ".jp2", ".jxl")
MAX_PIXELS, MAX_ASPECT, MAX_FILE_BYTES = 80_000_000, 1000, 512 << 20
# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")
_MOST_THREADS = 8


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def decode(content: bytes | Image.Image, *, exif: bool = True) -> Image.Image:
    """An 8-bit image, grey or RGB. With `exif`, it is turned upright by its tag."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content.copy()
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(
            f"it has {image.width}×{image.height} pixels, and the limits are {MAX_PIXELS:,} and {MAX_ASPECT:,} to 1"
        )
    if exif:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("it has float pixels of unknown range, where 8 or 16 bits are needed")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255 where they need scaling.
        return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode in ("1", "LA") else "RGB")


def decode_each(
    files: Files,
    rows: Sequence[int],
    use: Callable[[Image.Image], T],
    errors: dict[int, str] | None = None,
    *,
    exif: bool = True,
) -> dict[int, T]:
    """`use` of each row's image. A broken one is an error, or is left out and named in `errors`."""

    def of(some: Iterable[int]) -> dict[int, T]:
        found = {}
        for row in some:
            try:
                found[row] = use(decode(files.read(row), exif=exif))
            except MemoryError:
                raise
            except Exception as error:
                reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
                message = f"Cannot read the image {files.names[row]}: {reason}."
                if errors is None:
                    raise InputError(f"{message} Repair or remove it, or add --on-error skip.") from error
                errors[row] = message
        return found

    # Pillow lets other threads run while it decodes and resizes.
    if (threads := min(torch.get_num_threads(), _MOST_THREADS, len(rows) // 2)) < 2:
        return of(rows)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(of, [rows[start::threads] for start in range(threads)])
        return {row: value for part in parts for row, value in part.items()}


def to_pixels(image: Image.Image) -> Array:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def to_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
