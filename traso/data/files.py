"""A data set from a list of image files."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Image

from traso.callbacks import Progress, no_progress
from traso.data.dataset import NO_LABEL, Dataset, Files, Split, with_test_split
from traso.data.decoding import decode_each, read_file, to_pixels
from traso.data.pixels import PixelRange, pixel_keys
from traso.errors import InputError

log = logging.getLogger(__name__)
_AT_ONCE = 256


@dataclass(frozen=True)
class Listing:
    root: Path
    splits: dict[str, list[tuple[str, str]]]  # each file's path from the root, and its class or ""
    pixel_range: PixelRange | None = None

    def files(self, split: str = "test") -> Files:
        return _files(self.root, [name for name, _ in self.splits[split]], self.pixel_range)

    @property
    def classes(self) -> list[str]:
        names = {name for entries in self.splits.values() for _, name in entries} - {""}
        return (
            sorted(names, key=lambda n: (int(n), n))
            if all(name.isdecimal() and len(name) < 99 for name in names)
            else sorted(names)
        )


def read_listing(listing: Listing, progress: Progress = no_progress, *, skip: bool = False) -> Dataset:
    """Every image is decoded once, for its key. With `skip`, a broken one is left out and remembered."""
    index = {name: position for position, name in enumerate(listing.classes)}
    splits, shapes = {}, set()
    for split, entries in listing.splits.items():
        files, errors = listing.files(split), dict[int, str]() if skip else None
        keys = np.zeros(len(entries), dtype=np.int64)
        for start in range(0, len(entries), _AT_ONCE):
            rows = range(start, min(start + _AT_ONCE, len(entries)))
            for row, (key, shape) in decode_each(files, rows, _key_and_shape, errors).items():
                keys[row] = key
                shapes.add(shape)
            progress(f"reading {split} images", rows.stop, len(entries))
        skipped = {files.names[row]: error for row, error in sorted((errors or {}).items())}
        if not (kept := [row for row in range(len(entries)) if row not in (errors or ())]):
            raise InputError(f"None of the {split} images can be read. {next(iter(skipped.values()))}")
        if skipped:
            log.warning("Skipped %d of the %s images. The first: %s", len(skipped), split, next(iter(skipped.values())))
        labels = np.array([index.get(entries[row][1], NO_LABEL) for row in kept], dtype=np.int64)
        readable = _files(listing.root, [entries[row][0] for row in kept], listing.pixel_range)
        splits[split] = Split(readable, labels, keys[kept], skipped)
    sizes = {shape[1:] for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return Dataset(with_test_split(splits), tuple(index), max(shape[0] for shape in shapes), size)


def as_text(name: str) -> str:
    # macOS stores accents decomposed, and Linux allows names that are not UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _files(root: Path, paths: Sequence[str], pixel_range: PixelRange | None) -> Files:
    return Files(
        lambda row: read_file(root / paths[row]),
        [as_text(path) for path in paths],
        lambda: sum((root / path).stat().st_size for path in paths),
        pixel_range,
    )


def _key_and_shape(image: Image) -> tuple[int, tuple[int, int, int]]:
    pixels = to_pixels(image)
    return int(pixel_keys(pixels[None])[0]), pixels.shape
