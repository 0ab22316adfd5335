"""A data set's images and labels as one model needs them."""

import logging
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
from traso.data.labels import are_names, match_classes
from traso.data.pixels import Array
from traso.errors import InputError
from traso.models.classifier import Classifier, ModelCard
from traso.models.outputs import Logits

log = logging.getLogger(__name__)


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
    """At the model's size, with the data's own labels."""
    part = dataset.splits[split]
    framing = card.framing(input_shape(card, dataset))
    labels, keys = torch.from_numpy(part.labels), torch.from_numpy(part.keys)
    return Images(_fetcher(part, framing, dataset.shape), torch.arange(len(part)), labels, keys)


def unread_images(files: Files, framing: Framing, errors: dict[int, str] | None) -> Images:
    """Files that are decoded only when they are used, and so have no keys. A broken one is named in `errors`."""
    rows = torch.arange(len(files.names))
    return Images(partial(framing.of_files, files, errors), rows, torch.full_like(rows, NO_LABEL), rows)


def two_images(card: ModelCard, dataset: Dataset) -> Tensor:
    """Enough to see what a model returns."""
    return framed_images(card, dataset)[torch.zeros(2, dtype=torch.long)].read()


def images_for(model: Classifier, dataset: Dataset, split: str = "test") -> Images:
    card, images = model.card, framed_images(model.card, dataset, split)
    if not dataset.classes:
        return images
    outputs = Logits(model, two_images(card, dataset)).classes
    if card.classes and len(card.classes) != outputs:
        raise InputError(f"The model has {outputs} outputs but {len(card.classes)} class names. Check --classes.")
    return replace(images, labels=_outputs_for(images.labels, dataset, card.classes, outputs))


def _outputs_for(labels: Tensor, dataset: Dataset, model_classes: Sequence[str], outputs: int) -> Tensor:
    if are_names(model_classes) and tuple(model_classes) != dataset.classes:
        # A class without images needs no output.
        present, places = labels.unique(return_inverse=True)
        return torch.tensor(match_classes([dataset.classes[label] for label in present], model_classes, outputs))[
            places
        ]
    matched = match_classes(dataset.classes, model_classes, outputs)
    if (
        dataset.from_files
        and are_names(dataset.classes)
        and not are_names(model_classes)
        and matched == list(range(outputs))
    ):
        if list(dataset.classes) != sorted(dataset.classes):
            raise InputError(
                "The classes are numbers but no indices, and the model has no class names. Its outputs could be in "
                "numeric order (1, 2, …, 10), or in torchvision's (1, 10, 2, …). Name them with import-model --classes."
            )
        log.warning(
            "The model has no class names, so its outputs are taken to be the folders in order (%s, …). "
            "If they are not, name them with import-model --classes.",
            ", ".join(dataset.classes[:3]),
        )
    return torch.tensor(matched)[labels]


def _fetcher(split: Split, framing: Framing, shape: Shape | None) -> Callable[[Array], Array]:
    images = split.images
    if isinstance(images, Files):
        return partial(framing.of_files, images, None)
    if shape == framing.shape:
        return images.__getitem__
    if images[np.zeros(1, dtype=int)].dtype != np.uint8 or shape is None or shape[0] not in (1, 3):
        raise InputError(f"Only 8-bit grey or RGB arrays are resized. Give images of shape {framing.shape}.")
    return lambda rows: np.stack([framing(to_image(pixels)) for pixels in images[rows]])
