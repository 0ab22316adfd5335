"""Images from a Python program: tensors, a Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data

from traso.data.images import Images
from traso.data.ondisk import ArrayOnDisk, spooled
from traso.data.pixels import Array, Pixels, as_array
from traso.errors import InputError, blame_input

Source = Tensor | Array | data.Dataset[Any] | Iterable[Any]
_BATCH = 64
_KEYS = {"images": ("pixel_values", "images", "image", "img", "x"), "labels": ("labels", "label", "target", "y")}


def as_images(source: Source, labels: Tensor | Array | None = None) -> Images:
    """Wrap tensors, or read a loader once into a temporary file: it may shuffle, augment, or not fit in memory."""
    if isinstance(source, Tensor | np.ndarray):
        return Images.of(source, labels)
    if labels is not None:
        raise InputError("A Dataset or DataLoader brings its own labels. Give the other arguments by name.")
    found: list[Array] = []
    kinds: dict[tuple[tuple[int, ...], np.dtype[Any]], int] = {}

    def contents() -> Iterator[bytes]:
        for batch in data.DataLoader(source, _BATCH) if isinstance(source, data.Dataset) else source:
            images, own = _parts(batch)
            if images.ndim != 4:
                raise InputError(
                    f"Expected batches of shape (N, C, H, W), got {images.shape}. Put single images in a DataLoader, "
                    "and give grey ones a channel."
                )
            if not kinds:
                Pixels(images)
            kind = (images.shape[1:], images.dtype)
            kinds[kind] = kinds.get(kind, 0) + len(images)
            if len(kinds) > 1:
                raise InputError(f"Expected batches of one shape and one type; got {list(kinds)}.")
            found.extend(own)
            yield images.tobytes()

    with blame_input("Cannot read the images", "Expected tensors, or a Dataset or DataLoader of (images, labels)."):
        file = spooled(contents())
        (((shape, dtype), count),) = kinds.items()
    return Images.of(ArrayOnDisk(file, 0, (count, *shape), dtype), np.concatenate(found) if found else None)


def _parts(batch: Any) -> tuple[Array, list[Array]]:
    """The images, and their labels if there are any."""
    if isinstance(batch, Mapping):
        images, labels = ([batch[key] for key in keys if key in batch] for keys in _KEYS.values())
        batch = [images[0], *labels]
    images, *labels = batch if isinstance(batch, tuple | list) else [batch]
    return as_array(images), [as_array(own) for own in labels[:1]]
