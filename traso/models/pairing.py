"""A data set's images and labels as one model needs them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from traso.data.dataset import NO_LABEL, Dataset, Files, Shape, Split
from traso.data.decoding import to_image
from traso.data.framing import Framing
from traso.data.images import Images
from traso.data.labels import are_names, are_numbers, match_classes
from traso.data.pixels import Array
from traso.errors import InputError
from traso.models.classifier import Classifier, ModelCard
from traso.models.examination import examine, takes


def input_shape(card: ModelCard, dataset: Dataset) -> Shape:
    """The shape that the model will get. Files are resized to it; arrays only for a model that says how."""
    if card.input_size is None:
        if dataset.shape is None:
            raise InputError(
                "The images differ in size, and the model has none. Set it: traso import-model MODEL --input-size C,H,W"
            )
        channels = max(len(card.mean), len(card.std), dataset.channels if not dataset.from_files else 1)
        if not dataset.from_files and channels != dataset.channels:
            raise InputError(f"The model takes {channels} channels, but the images have {dataset.channels}.")
        return (channels if channels > 1 else dataset.channels, *dataset.shape[1:])
    if dataset.shape != card.input_size and not dataset.from_files and card.resize is None:
        raise InputError(
            f"The model takes images of shape {card.input_size}, but the data's are {dataset.shape}. "
            "Use a model and data that belong together."
        )
    return card.input_size


def framed_images(card: ModelCard, dataset: Dataset, split: str = "test") -> Images:
    """Return a split's images at the model's size, with the data's own labels."""
    part = dataset.splits[split]
    framing = card.framing(input_shape(card, dataset))
    labels, keys = torch.from_numpy(part.labels), torch.from_numpy(part.keys)
    return Images(_fetcher(part, framing, dataset.shape), torch.arange(len(part)), labels, keys)


def unread_images(files: Files, framing: Framing, errors: dict[int, str] | None) -> Images:
    """Files that are decoded only when they are used, and so have no keys. A broken one is named in `errors`."""
    rows = torch.arange(len(files.names))
    return Images(partial(framing.of_files, files, errors), rows, torch.full_like(rows, NO_LABEL), rows)


def count_outputs(model: Classifier, images: Images, classes: int = 0) -> int:
    """The model's number of classes. It is refused if it cannot take the images."""
    if not takes(model, images.shape):
        channels, *size = images.shape
        if channels in (1, 3) and not model.card.input_size and takes(model, other := (4 - channels, *size)):
            raise InputError(
                f"The model takes {other[0]} channel(s), and the images have {channels}. "
                f"To have files converted, import it with --input-size {','.join(map(str, other))}."
            )
    elif model.card.reading:
        return model.card.reading.classes
    return examine(model, images, classes=classes).reading.classes


def images_for(model: Classifier, dataset: Dataset, split: str = "test") -> Images:
    card, images = model.card, framed_images(model.card, dataset, split)
    if not dataset.classes:
        return images
    outputs = count_outputs(model, images, len(dataset.classes))
    if card.classes and len(card.classes) != outputs:
        raise InputError(f"The model has {outputs} outputs but {len(card.classes)} class names. Check --classes.")
    targets = dataset.splits[split].targets
    wanted = images.labels if targets is None else torch.cat([images.labels, torch.from_numpy(targets)])
    classes, places = classes_to_match(card, dataset, wanted)
    matched = torch.tensor(match_classes(classes, card.classes, outputs, card.class_order))[places]
    return replace(images, labels=matched[: len(images)], targets=None if targets is None else matched[len(images) :])


def classes_to_match(card: ModelCard, dataset: Dataset, labels: Tensor) -> tuple[Sequence[str], Tensor]:
    """The classes that need an output, and each image's place among them. Only an order needs the empty ones."""
    if tuple(card.classes) == dataset.classes or not (are_names(card.classes) or are_numbers(dataset.classes)):
        return dataset.classes, labels
    everywhere = [torch.from_numpy(split.labels) for split in dataset.splits.values()]
    present = (labels if are_names(card.classes) else torch.cat([labels, *everywhere])).unique()
    return [dataset.classes[label] for label in present], torch.searchsorted(present, labels)


def _fetcher(split: Split, framing: Framing, shape: Shape | None) -> Callable[[Array], Array]:
    images = split.images
    if isinstance(images, Files):
        return partial(framing.of_files, images, None)
    if shape == framing.shape and not framing.resize_all:
        return images.__getitem__
    if images[np.zeros(1, dtype=int)].dtype != np.uint8 or shape is None or shape[0] not in (1, 3):
        raise InputError(f"Only 8-bit grey or RGB arrays are resized. Give images of shape {framing.shape}.")
    return lambda rows: np.stack([framing(to_image(pixels)) for pixels in images[rows]])
