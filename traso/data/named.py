"""The data sets that traso knows by name."""

from dataclasses import replace

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path

from traso.data.arrays import from_arrays
from traso.data.dataset import Dataset
from traso.data.pixels import pixel_keys
from traso.data.splits import held_out
from traso.errors import blame_input

TORCHVISION_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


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
