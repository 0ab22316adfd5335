"""From an image of any size to a model's input."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from traso.data.dataset import Files, Shape
from traso.data.decoding import decode_each, to_pixels
from traso.data.pixels import Array
from traso.errors import InputError

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest", "box", "hamming")
_IN_TORCH = {"bilinear": "bilinear", "bicubic": "bicubic", "lanczos": "lanczos", "nearest": "nearest-exact"}


@dataclass(frozen=True)
class Framing:
    """Scale an image to cover the model's input, then cut out the centre."""

    shape: Shape
    resize: int | None = None  # the shorter side before the cut, for a model that wants a margin
    interpolation: str = "bilinear"
    squash: bool = False  # scale each side on its own
    exif: bool = True  # turn a file upright by its EXIF tag
    resize_all: bool = False  # also an image of the input's size, which is otherwise taken to be framed already
    pad: bool = False  # a `resize` below the input's size leaves a black border
    like_transformers: bool = False  # resize by torch's kernel, which rounds otherwise, and round a margin down

    def __call__(self, image: Image.Image) -> Array:
        channels, height, width = self.shape
        image = image.convert("L" if channels == 1 else "RGB")
        if self.resize_all or image.size != (width, height):
            covering = 0 if self.pad and self.resize else max(width / image.width, height / image.height)
            scale = max(covering, (self.resize or 0) / min(image.size))
            scaled = (int(image.width * scale + 1e-6), int(image.height * scale + 1e-6))
            if self.squash and self.resize:
                scaled = (width * self.resize // min(width, height), height * self.resize // min(width, height))
            left, top = self._margin(scaled[0] - width), self._margin(scaled[1] - height)
            image = self._resized(image, scaled).crop((left, top, left + width, top + height))
        return to_pixels(image)

    def of_files(self, files: Files, errors: dict[int, str] | None, rows: Array) -> Array:
        """Decode and frame these rows. An image that is named in `errors` comes as a black one."""
        if self.shape[0] not in (1, 3):
            raise InputError(f"Image files give one channel or three, and the model takes {self.shape[0]}.")
        framed = decode_each(files, rows.tolist(), self, errors, exif=self.exif)
        black = np.zeros(self.shape, np.uint8)
        return np.stack([framed.get(row, black) for row in rows.tolist()])

    def _resized(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        if not self.like_transformers or self.interpolation not in _IN_TORCH:
            return image.resize(size, Image.Resampling[self.interpolation.upper()])
        from torchvision.transforms.v2 import functional as T

        mode = T.InterpolationMode(_IN_TORCH[self.interpolation])
        return T.to_pil_image(T.resize(T.pil_to_tensor(image), [size[1], size[0]], mode))

    def _margin(self, excess: int) -> int:
        """Where torchvision's CenterCrop starts, before the image's edge if it pads."""
        if excess < 0:
            return -(-excess // 2)
        return excess // 2 if self.like_transformers else round(excess / 2)
