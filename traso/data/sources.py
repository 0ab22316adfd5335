"""Everything that `import-data` reads."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path

from traso.callbacks import Progress, no_progress
from traso.data.array_files import is_array_file, read_array_files, read_npz
from traso.data.arrays import from_arrays
from traso.data.dataset import NO_HINTS, Dataset, Hints
from traso.data.files import is_image_name, read_listing, walk
from traso.data.folders import list_folder
from traso.data.pixels import pixel_keys
from traso.data.splits import held_out
from traso.data.tables import list_table
from traso.disk import home_path
from traso.errors import InputError, blame_input

TORCHVISION_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMED_SETS = ("digits", *TORCHVISION_SETS)


def read_dataset(source: str, progress: Progress = no_progress, hints: Hints = NO_HINTS) -> Dataset:
    """A named data set, a folder, a table of files, or a file of arrays. `./digits` is a folder."""
    path = home_path(source)
    suffix = path.suffix.lower() if path.is_file() else None
    is_table = suffix in (".csv", ".tsv", ".txt")
    of_table = hints.images or hints.label_column or hints.split_column
    if (hints.labels and not is_array_file(path)) or (of_table and not is_table):
        raise InputError(
            "--labels goes with a .npy or IDX file, and --images, --label-column and --split-column with a CSV file."
        )
    if source == "digits":
        return read_digits()
    if source in TORCHVISION_SETS:
        return read_torchvision(source)
    is_folder = bool(source) and path.is_dir()
    if suffix == ".npz":
        return read_npz(path, hints, progress)
    if is_array_file(path) or (is_folder and _holds_arrays(path)):
        return read_array_files(path, hints, progress)
    if is_table or is_folder:
        listing = list_table(path, hints) if is_table else list_folder(path, exact=hints.exact_classes)
        return read_listing(replace(listing, pixel_range=hints.pixel_range), progress, skip=hints.skip_broken)
    problem = "is of no kind that traso reads" if path.exists() else "does not exist"
    raise InputError(
        f"The data {source!r} {problem}. Give a folder; a .csv, .npz, .npy or IDX file; or {', '.join(NAMED_SETS)}."
    )


def _holds_arrays(folder: Path) -> bool:
    return any(map(is_array_file, folder.iterdir())) and not any(is_image_name(parts[-1]) for parts in walk(folder)[0])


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
