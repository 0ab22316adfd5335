"""Which of the files under a folder are images, and a data set from a list of them."""

import logging
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL.Image import Image

from traso.callbacks import Progress, no_progress
from traso.data.dataset import NO_LABEL, Dataset, Files, Split, with_test_split
from traso.data.decoding import decode_each, image_format, read_file, to_pixels
from traso.data.labels import are_numbers
from traso.data.names import some
from traso.data.pixels import Array, PixelRange, pixel_keys
from traso.errors import InputError

log = logging.getLogger(__name__)
_AT_ONCE = 256
Parts = tuple[str, ...]  # of a path from the folder
# Also of formats that traso cannot read, so that such a photograph is an error and is never passed over.
IMAGE_ENDING = (
    r"\.(?:avif|bmp|gif|jfif|jpe?g|p[bgnp]m|png|tiff?|webp|hei[cf]|jp2|jxl|dcm|dicom|exr|svg|dng|cr[23]|nef|arw)"
)
_IMAGE_NAME = re.compile(rf"{IMAGE_ENDING}$", re.IGNORECASE)
_UNFINISHED = re.compile(rf"{IMAGE_ENDING}(\.(part|crdownload|download|tmp)|\?.*)$", re.IGNORECASE)
_DOCUMENT = re.compile(
    r".*\.[a-z][\w-]{0,15}~?|.*\.7z|(readme|licen[cs]e|copying|notice|citation|authors|changelog|makefile|icon\r).*"
    r"|\w+sums|notes|_success",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Listing:
    root: Path
    splits: dict[str, list[tuple[str, str]]]  # each file's path from the root, and its class or ""
    pixel_range: PixelRange | None = None
    targets: Mapping[str, str] = field(default_factory=dict)  # a class for each path, or none at all

    def files(self, split: str = "test") -> Files:
        paths = [path for path, _ in self.splits[split]]
        return Files(
            lambda row: read_file(self.root / paths[row]),
            [as_text(path) for path in paths],
            lambda row: (self.root / paths[row]).stat().st_size,
            self.pixel_range,
        )

    @property
    def classes(self) -> list[str]:
        names = {name for entries in self.splits.values() for _, name in entries}.union(self.targets.values()) - {""}
        return sorted(names, key=lambda name: (int(name), name)) if are_numbers(names) else sorted(names)


def read_listing(listing: Listing, progress: Progress = no_progress, *, skip: bool = False) -> Dataset:
    index = {name: position for position, name in enumerate(listing.classes)}
    splits = {
        split: (listing.files(split), np.array([index.get(name, NO_LABEL) for _, name in entries], dtype=np.int64))
        for split, entries in listing.splits.items()
    }
    targets = {
        split: np.array([index[listing.targets[path]] for path, _ in entries])
        for split, entries in listing.splits.items()
        if listing.targets
    }
    return read_files(splits, tuple(index), progress, targets, skip=skip)


def read_files(
    labelled: Mapping[str, tuple[Files, Array]],
    classes: Sequence[str],
    progress: Progress,
    targets: Mapping[str, Array],
    *,
    skip: bool,
) -> Dataset:
    """Decode every image once, for its key. With `skip`, a broken one is left out and remembered."""
    splits, shapes = {}, set()
    for split, (files, labels) in labelled.items():
        errors, keys = dict[int, str]() if skip else None, np.zeros(len(labels), dtype=np.int64)
        for start in range(0, len(labels), _AT_ONCE):
            rows = range(start, min(start + _AT_ONCE, len(labels)))
            for row, (key, shape) in decode_each(files, rows, _key_and_shape, errors).items():
                keys[row] = key
                shapes.add(shape)
            progress(f"reading {split} images", rows.stop, len(labels))
        skipped = {files.names[row]: error for row, error in sorted((errors or {}).items())}
        if not (kept := [row for row in range(len(labels)) if row not in (errors or ())]):
            raise InputError(f"None of the {split} images can be read. {next(iter(skipped.values()))}")
        if skipped:
            log.warning("Skipped %d of the %s images. The first: %s", len(skipped), split, next(iter(skipped.values())))
        splits[split] = Split(
            files.only(kept), labels[kept], keys[kept], skipped, targets[split][kept] if targets else None
        )
    sizes = {shape[1:] for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return Dataset(with_test_split(splits), tuple(classes), max(shape[0] for shape in shapes), size)


def as_text(name: str) -> str:
    # macOS stores accents decomposed, and Linux allows names that are not UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _key_and_shape(image: Image) -> tuple[int, tuple[int, int, int]]:
    pixels = to_pixels(image)
    return int(pixel_keys(pixels[None])[0]), pixels.shape


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if _is_visible(entry.name) and entry.is_dir())


def walk(folder: Path) -> tuple[list[Parts], list[Parts]]:
    """The files that are or should be images, and all else: documents, and hidden files and folders."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot look into {error.filename}: {error.strerror}.")

    images, others = list[Parts](), list[Parts]()
    for parent, children, names in os.walk(folder, followlinks=True, onerror=refuse):
        here, above = Path(parent).resolve(), Path(parent).relative_to(folder).parts
        others += [(*above, child) for child in children if not _is_visible(child)]
        # A link back to a folder above would repeat its images.
        children[:] = [c for c in children if _is_visible(c) and not here.is_relative_to((here / c).resolve())]
        for name in names:
            (images if _is_visible(name) and _should_be_image(here, name) else others).append((*above, name))
    return sorted(images), sorted(others)


def report_passed_over(folder: Path, others: Sequence[Parts], why: str = "hidden or no images") -> None:
    if others:
        names = some(as_text("/".join(parts)) for parts in others)
        log.warning("Passed over %d file(s) in %s, which are %s: %s.", len(others), folder, why, names)


def _should_be_image(folder: Path, name: str) -> bool:
    """Whether it is an image, or a broken one: a file that Pillow cannot open, and whose name says nothing else."""
    if is_image_name(name) or _UNFINISHED.search(name) or not _DOCUMENT.fullmatch(name):
        return True
    return image_format(folder / name) is not None if (folder / name).is_file() else False


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "__pycache__")
