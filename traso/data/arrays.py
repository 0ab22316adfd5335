"""Data sets from arrays of images and labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from traso.callbacks import Progress, no_progress
from traso.data.dataset import MAX_CLASSES, NO_HINTS, NO_LABEL, Dataset, Hints, Split, with_test_split
from traso.data.names import AS_WRITTEN, missing_labels, one_spelling
from traso.data.pixels import Array, Pixels, RangeError, Stack
from traso.errors import InputError


def from_arrays(
    splits: Mapping[str, tuple[Stack, Array | None]],
    classes: Sequence[str] = (),
    hints: Hints = NO_HINTS,
    progress: Progress = no_progress,
) -> Dataset:
    """Make a data set from each split's images, and its labels if there are any."""
    try:
        pixels = {
            name: Pixels(images, channels_last=_has_channels_last(images), pixel_range=hints.pixel_range)
            for name, (images, _) in splits.items()
        }
        for images in pixels.values():
            images.check_filled()
        keys = {name: images.keys(progress) for name, images in pixels.items()}
    except RangeError as error:
        raise InputError(
            f"Cannot scale the images: {error}. "
            f"Give the values of black and white, with import-data --pixel-range, such as {error.example}."
        ) from error
    shapes = {images.shape[1:] for images in pixels.values()}
    if len(shapes) > 1:
        raise InputError(f"The splits hold images of different shapes: {sorted(shapes)}.")
    labels = {name: label_vector(own, len(pixels[name])) for name, (_, own) in splits.items() if own is not None}
    if labels and (bare := [name for name in splits if name not in labels]):
        raise InputError(f"The {bare[0]} images have no labels, and the others do. Add theirs, or leave them out.")
    if labels:
        labels, classes = index_labels(labels, classes, hints.exact_classes)
    made = {
        name: Split(images, labels.get(name, np.full(len(images), NO_LABEL)), keys[name])
        for name, images in pixels.items()
    }
    channels, height, width = shapes.pop()
    return Dataset(with_test_split(made), tuple(classes) if labels else (), channels, (height, width))


def label_vector(labels: Array, count: int) -> Array:
    """Read one label for each image, from a vector, a column or one-hot rows."""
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


def index_labels(
    labels: dict[str, Array], classes: Sequence[str], exact: bool
) -> tuple[dict[str, Array], Sequence[str]]:
    """Turn each split's names or numbers into indices, and name the classes if they are not given."""
    if len({names.dtype.kind in "SU" for names in labels.values()}) > 1:
        raise InputError("One split has names for labels, and another has numbers. Give all the same kind.")
    values = np.unique(np.concatenate(list(labels.values())))
    if values.dtype.kind in "SU":
        return _index_names({split: names.astype(str).tolist() for split, names in labels.items()}, classes, exact)
    limit = len(classes) or MAX_CLASSES
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values < limit) & (values % 1 == 0)).all():
        raise InputError(f"Labels must be whole numbers from 0 to {limit - 1}; got {values[0]} to {values[-1]}.")
    classes = classes or [str(label) for label in range(int(values[-1]) + 1)]
    return {split: numbers.astype(np.int64) for split, numbers in labels.items()}, classes


def _index_names(
    labels: dict[str, list[str]], classes: Sequence[str], exact: bool
) -> tuple[dict[str, Array], Sequence[str]]:
    every = [label for own in labels.values() for label in own]
    as_written = exact or bool(classes)
    if not as_written and (missing := missing_labels(every)):
        raise InputError(
            f"Some images have no label, only {min(missing)!r}. Leave them out. If that is a class, give {AS_WRITTEN}."
        )
    names = {label: label for label in every} if as_written else one_spelling(every)
    classes = classes or sorted(set(names.values()))
    if unknown := set(names.values()) - set(classes):
        raise InputError(f"The label {min(unknown)!r} is not among the classes.")
    index = {name: position for position, name in enumerate(classes)}
    return {split: np.array([index[names[label]] for label in own]) for split, own in labels.items()}, classes
