"""Data sets that come as image files."""

import logging
import os
import unicodedata
from pathlib import Path

import numpy as np

from traso.callbacks import Progress, no_progress
from traso.data.dataset import SPLIT_NAMES, Dataset, Files, Split, with_test_split
from traso.data.decoding import SUFFIXES, decode, to_pixels
from traso.data.pixels import pixel_keys
from traso.errors import InputError, blame_input

log = logging.getLogger(__name__)
_NO_LABEL = -1


def read_class_folders(root: Path, progress: Progress = no_progress) -> Dataset:
    """`root/CLASS/…` or `root/SPLIT/CLASS/…`."""
    folders = _subfolders(root)
    split_folders = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # "train" is also a class of vehicle: a split holds class folders, and a class holds images.
    if not any(_subfolders(folder) for folder in split_folders):
        split_folders = []
    elif others := [folder.name for folder in folders if folder not in split_folders]:
        log.warning("Left out of %s, since they are no split: %s.", root, ", ".join(others))
    listing: dict[str, list[tuple[Path, str]]] = {}
    for top in split_folders or [root]:
        found = [(file, _text(folder.name)) for folder in _subfolders(top) for file in _image_files(folder)]
        if not found:
            raise InputError(f"{top} has no class folders with images in them. Expected {top}/CLASS/IMAGE.png.")
        if loose := sum(_is_image(path) for path in top.iterdir()):
            log.warning("Left out %d image(s) directly in %s, since they have no class.", loose, top)
        listing.setdefault(SPLIT_NAMES[top.name.lower()] if split_folders else "test", []).extend(found)
    names = {name for files in listing.values() for _, name in files}
    if "train" in listing and (unseen := names - {name for _, name in listing["train"]}):
        raise InputError(
            f"{root} has a class folder {min(unseen)!r} that its training split lacks. "
            "Every split needs the same class folders; move any images without labels elsewhere."
        )
    classes = sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)
    return _read_files(root, listing, classes, progress)


def read_unlabelled(path: Path, progress: Progress = no_progress) -> Dataset:
    """One image, or every image under a folder."""
    files = [path] if path.is_file() else _image_files(path)
    if not files:
        raise InputError(f"Found no images at {path}.")
    root = path.parent if path.is_file() else path
    return _read_files(root, {"test": [(file, "") for file in files]}, [], progress)


def _read_files(
    root: Path, listing: dict[str, list[tuple[Path, str]]], classes: list[str], progress: Progress
) -> Dataset:
    index = {name: position for position, name in enumerate(classes)}
    splits, shapes = {}, set()
    for split, entries in listing.items():
        paths = [path for path, _ in entries]
        keys = np.empty(len(paths), dtype=np.int64)
        for row, path in enumerate(paths):
            with blame_input(f"Cannot read {path}"):
                pixels = to_pixels(decode(path.read_bytes(), str(path)))
            keys[row] = pixel_keys(pixels[None])[0]
            shapes.add(pixels.shape)
            progress(f"reading {split} images", row + 1, len(paths))
        labels = np.array([index.get(name, _NO_LABEL) for _, name in entries], dtype=np.int64)
        splits[split] = Split(_files(root, paths), labels, keys)
    sizes = {shape[1:] for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return Dataset(with_test_split(splits), tuple(classes), max(shape[0] for shape in shapes), size)


def _files(root: Path, paths: list[Path]) -> Files:
    return Files(lambda row: paths[row].read_bytes(), [_text(p.relative_to(root).as_posix()) for p in paths])


def _text(name: str) -> str:
    # macOS stores accents decomposed, and Linux allows names that are not UTF-8.
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "__pycache__")


def _is_image(path: Path) -> bool:
    return _is_visible(path.name) and path.suffix.lower() in SUFFIXES and not path.is_dir()


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_visible(path.name) and path.is_dir())


def _image_files(folder: Path) -> list[Path]:
    files = []
    for parent, children, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link back to a folder above would repeat its images.
        children[:] = [c for c in children if _is_visible(c) and not here.is_relative_to((here / c).resolve())]
        files += [path for name in names if _is_image(path := Path(parent, name))]
    return sorted(files)
