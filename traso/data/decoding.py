"""From an image file to the pixels that a model takes."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from traso.data.dataset import Shape
from traso.data.pixels import Array
from traso.errors import InputError, blame_input

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_PIXELS = 80_000_000
# Pillow would hand some other formats, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "AVIF")


def decode(content: bytes, name: str) -> Image.Image:
    """An upright 8-bit image, grey or RGB."""
    with blame_input(f"Cannot read the image {name}", "Repair or remove it."):
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InputError(f"{name} has {image.width}×{image.height} pixels; the limit is {MAX_PIXELS:,}.")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise InputError(f"{name} has float pixels of unknown range. Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit values at 255 where they need scaling.
            return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def to_pixels(image: Image.Image) -> Array:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def to_image(pixels: Array) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


@dataclass(frozen=True)
class Framing:
    """Scale an image to cover the model's input, then cut out the centre."""

    shape: Shape
    resize: int | None = None  # the shorter side before the cut, for a model that wants a margin
    interpolation: str = "bilinear"
    squash: bool = False  # scale each side on its own

    def __call__(self, image: Image.Image) -> Array:
        channels, height, width = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        # An image of the model's own size has been framed already.
        if image.size != (width, height):
            cover = max(width / image.width, height / image.height, (self.resize or 0) / min(image.size))
            scaled = (int(image.width * cover + 1e-6), int(image.height * cover + 1e-6))
            if self.squash and self.resize:
                scaled = (width * self.resize // min(width, height), height * self.resize // min(width, height))
            left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
            image = image.resize(scaled, Image.Resampling[self.interpolation.upper()])
            image = image.crop((left, top, left + width, top + height))
        return to_pixels(image)
