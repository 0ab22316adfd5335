"""Parts of a data set. They follow from the pixels, so no seed, order or sample moves an image."""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from traso.data.images import Images
from traso.errors import InputError

log = logging.getLogger(__name__)
DETECTOR_PARTS = {"fit": (0.0, 0.2), "calibration": (0.2, 0.5), "report": (0.5, 1.0)}
_HALF_KEY = 1 << 32


def in_part(keys: Tensor, part: str) -> Tensor:
    """Which images belong to one of the three parts that detector work cuts the test split into."""
    start, end = DETECTOR_PARTS[part]
    position = ((keys >> 32) % _HALF_KEY).double() / _HALF_KEY
    return (position >= start) & (position < end)


def leaders(keys: Tensor, groups: Tensor) -> Tensor:
    """For each image, the row of the one that stands for its group. The choice says nothing about that one's part."""
    order = (keys % _HALF_KEY).argsort(stable=True)
    _, first, places = np.unique(groups[order].numpy(), return_index=True, return_inverse=True)
    return order[first[places]][order.argsort()]


def leading_rows(images: Images, groups: Tensor) -> Tensor:
    """The rows of the images that stand for their groups, in order."""
    return leaders(images.keys, groups).unique()


def one_of_each(images: Images, groups: Tensor) -> Images:
    return images[leading_rows(images, groups)]


def split_size_for(count: int, part: str) -> int:
    """How many test images it takes for a part to have `count`, four times in five or more."""
    start, end = DETECTOR_PARTS[part]
    return math.ceil((count + math.sqrt(count)) / (end - start))


def held_out(labels: Tensor, keys: Tensor, share: float) -> Tensor:
    """Which images to hold out, the same share of each class. Copies of an image stay together."""
    # The low half of a key, since the high half decides the detector's parts.
    order = keys % _HALF_KEY
    chosen = torch.zeros(len(keys), dtype=torch.bool)
    for label in labels.unique():
        distinct = order[labels == label].unique()
        count = min(max(1, round(share * len(distinct))), len(distinct) - 1)
        chosen |= (labels == label) & (order < distinct[count])
    return chosen


def hold_out(images: Images, share: float) -> tuple[Images, Images]:
    """The images kept, and those held out."""
    chosen = held_out(images.labels, images.keys, share)
    return images[~chosen], images[chosen]


def unseen(images: Images, training_keys: Tensor, what: str = "test") -> Images:
    """Those that are not also training images. A model is surer of these, which would flatter every figure."""
    kept = images[~torch.isin(images.keys, training_keys)]
    if not len(kept):
        raise InputError(
            f"The model was trained on all of these {what} images, or they are also in the data's training split. "
            "Give it others."
        )
    if len(kept) < len(images):
        log.warning(
            "Using the %d of %d %s images that the model was not trained on. The other %d are also training images.",
            len(kept), len(images), what, len(images) - len(kept),
        )  # fmt: skip
    return kept
