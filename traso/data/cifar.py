"""The binary batches of CIFAR-10 and CIFAR-100."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from traso.callbacks import Progress
from traso.data.arrays import from_arrays
from traso.data.dataset import Dataset, Hints
from traso.data.ondisk import stacked
from traso.data.pixels import Array, Stack
from traso.errors import InputError
from traso.texts import read_text

_SHAPE, _PIXELS = (3, 32, 32), 3072
_RECORDS_AT_ONCE = 1000
# By the bytes before each image: the number of values of each, and the file of names. The last byte is the class.
_KINDS = {1: ((10,), "batches.meta.txt"), 2: ((20, 100), "fine_label_names.txt")}
BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin")
PICKLED_BATCH = re.compile(r"data_batch_\d+|test_batch|batches\.meta|meta")


def read_cifar(paths: Sequence[Path], hints: Hints, progress: Progress) -> Dataset:
    """Read one batch, or those of a folder. Class names come from the text file beside them."""
    kinds = {_label_bytes(path) for path in paths}
    if len(kinds) > 1:
        raise InputError(f"{paths[0].parent} has batches of both CIFAR-10 and CIFAR-100. Keep them apart.")
    counts, names_file = _KINDS[width := kinds.pop()]
    splits: dict[str, tuple[Stack, Array | None]] = {}
    for split in ("train", "test"):
        if own := [path for path in paths if path.name.startswith("test") == (split == "test")]:
            labels = np.concatenate([records[:, width - 1].copy() for records in _records(own, width)])
            splits[split] = (
                stacked(records[:, width:].reshape(-1, *_SHAPE) for records in _records(own, width)),
                labels,
            )
    names = paths[0].with_name(names_file)
    classes = read_text(names).split() if names.is_file() else [*map(str, range(counts[-1]))]
    return from_arrays(splits, classes, hints, progress)


def _label_bytes(path: Path) -> int:
    size = path.stat().st_size
    for width, (counts, _) in _KINDS.items():
        if (
            size
            and not size % (width + _PIXELS)
            and all((own[:, :width] < counts).all() for own in _records([path], width))
        ):
            return width
    raise InputError(
        f"{path} is cut off, or is no binary batch of CIFAR, which has a label and 3,072 bytes for each image."
    )


def _records(paths: Sequence[Path], width: int) -> Iterator[Array]:
    for path in paths:
        with path.open("rb") as file:
            while content := file.read(_RECORDS_AT_ONCE * (width + _PIXELS)):
                yield np.frombuffer(content, np.uint8).reshape(-1, width + _PIXELS)
