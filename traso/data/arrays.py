"""Data sets that come as arrays: `.npz` files and the named ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path

from traso.data.dataset import SPLIT_NAMES, Dataset, Split, with_test_split
from traso.data.pixels import Array, checked_pixels, pixel_keys
from traso.data.splits import held_out
from traso.errors import InputError, blame_input

TORCHVISION_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
MAX_CLASSES = 100_000
_ROLES = dict.fromkeys(("x", "images", "data"), "images") | dict.fromkeys(
    ("y", "labels", "targets", "target"), "labels"
)


def from_arrays(splits: Mapping[str, tuple[Array, Array]], classes: Sequence[str] = ()) -> Dataset:
    """A data set from each split's images and labels."""
    pixels = {name: checked_pixels(_channels_first(images)) for name, (images, _) in splits.items()}
    labels = {name: _label_vector(splits[name][1], len(pixels[name])) for name in splits}
    shapes = {images.shape[1:] for images in pixels.values()}
    if len(shapes) > 1:
        raise InputError(f"The splits hold images of different shapes: {sorted(shapes)}.")
    labels, classes = _index_labels(labels, classes)
    channels, height, width = shapes.pop()
    made = {name: Split(pixels[name], labels[name], pixel_keys(pixels[name])) for name in splits}
    return Dataset(with_test_split(made), tuple(classes), channels, (height, width))


def read_npz(path: Path) -> Dataset:
    with blame_input(f"Cannot read {path} as a .npz file"), np.load(path, allow_pickle=False) as file:
        found: dict[str, dict[str, Array]] = {}
        for key in file.files:
            words = re.split(r"[_\-/ ]", key.lower())
            roles = [_ROLES[word] for word in words if word in _ROLES]
            splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
            if len(roles) == 1 and len(words) == 1 + len(splits):
                arrays = found.setdefault(splits[0] if splits else "", {})
                if roles[0] in arrays:
                    raise InputError(f"{path} has more than one array that could be {key}. Keep one of them.")
                arrays[roles[0]] = file[key]
        if "" in found and "train" not in found:
            found["train"] = found.pop("")
        classes = file["classes"].astype(str).tolist() if "classes" in file.files else []
        if not found or "" in found or any(len(arrays) != 2 for arrays in found.values()):
            raise InputError(
                f"{path} holds {', '.join(file.files[:12]) or 'nothing'}. "
                "Expected x and y, or x_train, y_train, x_test and y_test."
            )
    return from_arrays({name: (pair["images"], pair["labels"]) for name, pair in found.items()}, classes)


def read_digits() -> Dataset:
    """scikit-learn's 1,797 digits. Half are for testing, so that calibration has enough."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target
    test = held_out(torch.from_numpy(labels), torch.from_numpy(pixel_keys(images)), 0.5).numpy()
    splits = {"train": (images[~test], labels[~test]), "test": (images[test], labels[test])}
    return replace(from_arrays(splits), flips=False)


def read_torchvision(name: str) -> Dataset:
    from torchvision import datasets

    make = getattr(datasets, TORCHVISION_SETS[name])
    with blame_input(f"Cannot download {name}", "Check the network, or import a folder or .npz file."):
        folder = user_cache_path("traso")
        # The processes of one job all start here together.
        with FileLock(folder / f"{name}.lock"):
            parts = {split: make(folder, train=split == "train", download=True) for split in ("train", "test")}
    splits = {split: (np.asarray(part.data), np.asarray(part.targets)) for split, part in parts.items()}
    # torchvision calls MNIST's classes "0 - zero", and so on; plain indices match any model.
    classes = () if name == "mnist" else parts["test"].classes
    return replace(from_arrays(splits, classes), flips=name != "mnist")


def _channels_first(images: Array) -> Array:
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise InputError(f"Expected images of shape (N, H, W), (N, H, W, C) or (N, C, H, W); got {images.shape}.")
    first, last = images.shape[1], images.shape[3]
    if first == last and first <= 4:
        raise InputError(f"Cannot tell which axis of {images.shape} holds the channels.")
    return images if first <= last else np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def _label_vector(labels: Array, count: int) -> Array:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(f"Expected one class for each of {count} images, got labels of shape {labels.shape}.")
    return labels


def _index_labels(labels: dict[str, Array], classes: Sequence[str]) -> tuple[dict[str, Array], Sequence[str]]:
    values = np.unique(np.concatenate(list(labels.values())))
    if values.dtype.kind in "SU":
        classes = classes or values.astype(str).tolist()
        if unknown := set(values.astype(str)) - set(classes):
            raise InputError(f"The label {str(min(unknown))!r} is not among the classes.")
        index = {name: position for position, name in enumerate(classes)}
        return {split: np.array([index[n] for n in names.astype(str)]) for split, names in labels.items()}, classes
    limit = len(classes) or MAX_CLASSES
    if values.dtype.kind not in "biuf" or not ((values >= 0) & (values < limit) & (values % 1 == 0)).all():
        raise InputError(f"Labels must be whole numbers from 0 to {limit - 1}; got {values[0]} to {values[-1]}.")
    classes = classes or [str(label) for label in range(int(values[-1]) + 1)]
    return {split: numbers.astype(np.int64) for split, numbers in labels.items()}, classes
