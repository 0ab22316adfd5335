"""From an image file to the pixels that a model takes."""

import io
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from traso.data.dataset import Files
from traso.data.depth import Depth, to_8_bits
from traso.data.pixels import Array, PixelRange, RangeError
from traso.errors import InputError, first_line

MAX_PIXELS, MAX_ASPECT, MAX_FILE_BYTES = 80_000_000, 1000, 512 << 20
# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")
# Pillow knows these by their first bytes, but they hold other things than an image.
_NO_IMAGES = ("BUFR", "GRIB", "HDF5", "MPEG")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MOST_THREADS = 8
_RANGE_FIX = "Give black and white, as --pixel-range of import-data or detect --images, or a Guard's pixel_range"


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


def image_format(file: Path | io.BytesIO) -> str | None:
    """What Pillow takes a file for by its header, or None if for no image."""
    try:
        with Image.open(file) as image:
            return None if image.format in _NO_IMAGES else image.format
    except Image.DecompressionBombError:
        return "oversized"
    except Exception:  # text can start like a header, and a plugin then raises what it likes
        return None


def decode(content: bytes | Image.Image, *, exif: bool = True, pixel_range: PixelRange | None = None) -> Image.Image:
    """An 8-bit image, grey or RGB. With `exif`, it is turned upright by its tag.

    `pixel_range` gives black and white for a file of more than 8 bits.
    """
    image, file = (_opened(content), content) if isinstance(content, bytes) else (content, None)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(
            f"it has {image.width}×{image.height} pixels, and the limits are {MAX_PIXELS:,} and {MAX_ASPECT:,} to 1"
        )
    depth = Depth.of(image)
    image.load()
    turn = _turn(image) if exif else None
    if depth:
        image = to_8_bits(image, depth, file, pixel_range)
    elif image.mode not in ("L", "RGB"):
        image = _opaque(image)
    return image if turn is None else image.transpose(turn)


def decode_each[T](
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
                found[row] = use(decode(files.read(row), exif=exif, pixel_range=files.pixel_range))
            except MemoryError:
                raise
            except Exception as error:
                reason = getattr(error, "strerror", None) or first_line(error).rstrip(".")
                message = f"Cannot read the image {files.names[row]}: {reason}."
                fix = "Repair or remove it, or add --on-error skip."
                if isinstance(error, RangeError):
                    message, fix = f"{message} {_RANGE_FIX}, such as {error.example}.", ""
                if errors is None:
                    raise InputError(f"{message} {fix}".strip()) from error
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


def _opened(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        other = image_format(io.BytesIO(content))
        raise ValueError(f"it is {f'{other}, and ' if other else ''}none of {', '.join(_FORMATS)}") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also writes every other tag again, and fails on one of the wrong type.
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _opaque(image: Image.Image) -> Image.Image:
    """Drop the alpha channel, as torchvision does."""
    opaque = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    if image.has_transparency_data and opaque.getcolors(1) and not image.convert("RGBA").getchannel("A").getcolors(1):
        raise ValueError("it is drawn in its alpha channel alone, and needs a background")
    return opaque
