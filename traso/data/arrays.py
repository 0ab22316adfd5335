"""Data sets from arrays of images and labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from traso.callbacks import Progress, no_progress
from traso.data.dataset import MAX_CLASSES, NO_LABEL, Dataset, Split, with_test_split
from traso.data.pixels import Array, Pixels, Stack
from traso.errors import InputError


def from_arrays(
    splits: Mapping[str, tuple[Stack, Array | None]], classes: Sequence[str] = (), progress: Progress = no_progress
) -> Dataset:
    """A data set from each split's images, and its labels if there are any."""
    pixels = {name: Pixels(images, channels_last=_has_channels_last(images)) for name, (images, _) in splits.items()}
    shapes = {images.shape[1:] for images in pixels.values()}
    if len(shapes) > 1:
        raise InputError(f"The splits hold images of different shapes: {sorted(shapes)}.")
    labels = {name: label_vector(own, len(pixels[name])) for name, (_, own) in splits.items() if own is not None}
    if labels and (bare := [name for name in splits if name not in labels]):
        raise InputError(f"The {bare[0]} images have no labels, and the others do. Add theirs, or leave them out.")
    if labels:
        labels, classes = _index_labels(labels, classes)
    made = {
        name: Split(images, labels.get(name, np.full(len(images), NO_LABEL)), images.keys(progress))
        for name, images in pixels.items()
    }
    channels, height, width = shapes.pop()
    return Dataset(with_test_split(made), tuple(classes) if labels else (), channels, (height, width))


def label_vector(labels: Array, count: int) -> Array:
    """From a vector, a column or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(f"Expected one class for each of {count} images, got labels of shape {labels.shape}.")
    return labels


def _has_channels_last(images: Stack) -> bool:
    if len(images.shape) == 3:
        return False
    if len(images.shape) != 4:
        raise InputError(f"Expected images of shape (N, H, W), (N, H, W, C) or (N, C, H, W); got {images.shape}.")
    first, last = images.shape[1], images.shape[3]
    if first == last and first <= 4:
        raise InputError(f"Cannot tell which axis of {images.shape} holds the channels.")
    return first > last


def _index_labels(labels: dict[str, Array], classes: Sequence[str]) -> tuple[dict[str, Array], Sequence[str]]:
    if len({names.dtype.kind in "SU" for names in labels.values()}) > 1:
        raise InputError("One split has names for labels, and another has numbers. Give all the same kind.")
    values = np.unique(np.concatenate(list(labels.values())))
    if values.dtype.kind in "SU":
        classes = classes or values.astype(str).tolist()
        if unknown := set(values.astype(str)) - set(classes):
            raise InputError(f"The label {str(min(unknown))!r} is not among the classes.")
        index = {name: position for position, name in enumerate(classes)}
        return {split: np.array([index[n] for n in names.astype(str)]) for split, names in labels.items()}, classes
    limit = len(classes) or MAX_CLASSES
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values < limit) & (values % 1 == 0)).all():
        raise InputError(f"Labels must be whole numbers from 0 to {limit - 1}; got {values[0]} to {values[-1]}.")
    classes = classes or [str(label) for label in range(int(values[-1]) + 1)]
    return {split: numbers.astype(np.int64) for split, numbers in labels.items()}, classes
