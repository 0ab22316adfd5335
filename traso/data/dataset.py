"""A data set as it was imported, before any model has had a say in its size or labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from traso.data.pixels import Array, PixelRange

Shape = tuple[int, int, int]
NO_LABEL = -1
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Hints:
    """What a source does not say about itself."""

    labels: Path | None = None  # of an array file, or of ImageNet's validation images
    images: Path | None = None  # the folder that a table's names start from
    label_column: str | None = None
    skip_broken: bool = False
    split_column: str | None = None
    pixel_range: PixelRange | None = None  # of arrays, and of files with more than 8 bits
    exact_classes: bool = False  # every folder and every spelling of a label is a class
    shape: tuple[int, ...] | None = None  # of the images in a table of pixels, in the order of its values
    target_column: str | None = None  # of a table of files: the class that an attack is to reach


NO_HINTS = Hints()


class Rows(Protocol):
    """An array, in memory or on disk, that gives the rows asked for."""

    def __getitem__(self, rows: Array, /) -> Array: ...


@dataclass(frozen=True)
class Files:
    """Image files, kept encoded so that each model can resize them once, in its own way."""

    read: Callable[[int], Any]  # a file's bytes, or an image that is open already
    names: Sequence[str]
    size: Callable[[int], int] = lambda row: 0  # of a file, in bytes
    pixel_range: PixelRange | None = None  # of those with more than 8 bits, where the user gave it

    def only(self, rows: Sequence[int]) -> Files:
        names = [self.names[row] for row in rows]
        return Files(lambda row: self.read(rows[row]), names, lambda row: self.size(rows[row]), self.pixel_range)


@dataclass(frozen=True)
class Split:
    images: Rows | Files
    labels: Array
    keys: Array
    skipped: dict[str, str] = field(default_factory=dict)  # files that could not be read, and why
    targets: Array | None = None  # a class for each image, for targeted attacks

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, Split]  # "test", and perhaps "train" and "validation"
    classes: tuple[str, ...]  # empty where the images have no labels
    channels: int
    size: tuple[int, int] | None  # None where sizes are mixed
    flips: bool = True  # whether a mirrored image keeps its class

    @property
    def shape(self) -> Shape | None:
        return (self.channels, *self.size) if self.size else None

    @property
    def from_files(self) -> bool:
        return isinstance(self.splits["test"].images, Files)


def with_test_split(splits: dict[str, Split]) -> dict[str, Split]:
    """Make sure of a test split: the validation images serve as one, or else the only split does."""
    if "test" in splits:
        return splits
    stand_in = "validation" if "validation" in splits else "train"
    return {"test" if name == stand_in else name: split for name, split in splits.items()}
