"""Tiny-ImageNet and ImageNet, whose validation images lie in one folder and have their labels in a file."""

import csv
import re
from pathlib import Path

from traso.data.files import Listing, walk
from traso.errors import InputError, blame_input
from traso.texts import read_text

_TINY_LABELS, _KAGGLE_LABELS, _DEVKIT_LABELS = (
    "val_annotations.txt",
    "LOC_val_solution.csv",
    "ILSVRC2012_validation_ground_truth.txt",
)
# From the folder of the images, or one above it.
_LABEL_FILES = (
    _KAGGLE_LABELS,
    "imagenet_2012_validation_synset_labels.txt",
    f"ILSVRC2012_devkit_t12/data/{_DEVKIT_LABELS}",
)
_IMAGE_FOLDERS = (".", "val", "ILSVRC2012_img_val", "ILSVRC/Data/CLS-LOC/val")
_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})(?:_(n\d{8}))?\.\w+")
_WORDNET_ID = re.compile(r"n\d{8}")


def list_imagenet(path: Path, labels: Path | None) -> Listing | None:
    """List a folder in one of these layouts, or that of its file of labels. Classes are WordNet ids."""
    if path.is_file():
        if path.name not in (_TINY_LABELS, _KAGGLE_LABELS):
            return None
        path, labels = path.parent, path
    if _is_tiny_validation(path):
        return Listing(path, {"test": _tiny_validation(path, "images")})
    if _is_tiny_validation(path / "val"):
        training = [("/".join(("train", *parts)), parts[0]) for parts in _images(path / "train") if len(parts) > 1]
        splits = {"train": training, "test": _tiny_validation(path / "val", "val/images")}
        return Listing(path, {name: entries for name, entries in splits.items() if entries})
    folder = next((path / name for name in _IMAGE_FOLDERS if any((path / name).glob("ILSVRC2012_val_0*"))), None)
    return _validation(folder, labels) if folder else None


def _images(folder: Path) -> list[tuple[str, ...]]:
    return walk(folder)[0] if folder.is_dir() else []


def _is_tiny_validation(folder: Path) -> bool:
    """False too where a script has moved the images into class folders."""
    return (folder / _TINY_LABELS).is_file() and bool(_images(folder / "images"))


def _tiny_validation(folder: Path, prefix: str) -> list[tuple[str, str]]:
    path = folder / _TINY_LABELS
    labels = {words[0]: words[1] for line in read_text(path).splitlines() if len(words := line.split()) > 1}
    images = _images(folder / "images")
    return [("/".join((prefix, *parts)), _wordnet_id(labels.get(parts[-1]), parts[-1], path)) for parts in images]


def _validation(folder: Path, labels: Path | None) -> Listing | None:
    names = [found for parts in _images(folder) if (found := _IMAGE.fullmatch("/".join(parts)))]
    if not labels and names and all(name[2] for name in names):
        return Listing(folder, {"test": [(name[0], name[2]) for name in names]})
    nearby = (above / name for above in (folder, *folder.resolve().parents[:4]) for name in _LABEL_FILES)
    if not (labels := labels or next(filter(Path.is_file, nearby), None)) or not names:
        return None
    with blame_input(f"Cannot read {labels} as ImageNet's labels"):
        by_number = _labels(labels)
    return Listing(
        folder, {"test": [(own[0], _wordnet_id(by_number.get(int(own[1])), own[0], labels)) for own in names]}
    )


def _labels(path: Path) -> dict[int, str]:
    """The label of each image, by the number in its name."""
    lines = read_text(path).splitlines()
    if lines[0].startswith("ImageId"):
        return {int(name[-8:]): boxes.split()[0] for name, boxes in filter(None, csv.reader(lines[1:]))}
    labels = [line.strip() for line in lines]
    if labels[0].isdecimal():
        labels = _devkit_ids(path, labels)
    return dict(enumerate(labels, 1))


def _devkit_ids(path: Path, numbers: list[str]) -> list[str]:
    from scipy.io import loadmat

    if not (meta := path.with_name("meta.mat")).is_file():
        raise InputError(f"The numbers in {path} are no class indices. Put the development kit's meta.mat beside it.")
    ids = {int(own["ILSVRC2012_ID"]): str(own["WNID"]) for own in loadmat(meta, simplify_cells=True)["synsets"]}
    return [ids[int(number)] for number in numbers if number]


def _wordnet_id(label: str | None, image: str, path: Path) -> str:
    if label is None or not _WORDNET_ID.fullmatch(label):
        raise InputError(f"{path} has no WordNet id for {image}. It may be cut off, or be of other images.")
    return label
