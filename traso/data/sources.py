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
from traso.data.cifar import BATCH, PICKLED_BATCH, read_cifar
from traso.data.dataset import NO_HINTS, Dataset, Hints
from traso.data.files import Listing, is_image_name, read_listing, walk
from traso.data.folders import list_folder
from traso.data.imagenet import list_imagenet
from traso.data.pixels import pixel_keys
from traso.data.splits import held_out
from traso.data.svhn import read_svhn
from traso.data.table_rows import PixelTable
from traso.data.tables import list_table
from traso.disk import home_path
from traso.errors import InputError, blame_input

TORCHVISION_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
NAMED_SETS = ("digits", *TORCHVISION_SETS)
_KINDS = f"a folder; a .csv, .parquet, .npz, .npy, .mat, .bin or IDX file; or {', '.join(NAMED_SETS)}"
_OF_COLUMNS, _OF_NAMES = ("label_column", "split_column"), ("images", "target_column")
# What each hint is for.
_HINTS = {"labels": "a .npy or IDX file, or ImageNet's validation images", "shape": "a CSV file of pixels"}
_HINTS |= dict.fromkeys(_OF_NAMES, "a CSV file that names images") | dict.fromkeys(_OF_COLUMNS, "a CSV or Parquet file")
# Parquet files may come with so many pictures for their README.
_ILLUSTRATIONS = 10


def read_dataset(source: str, progress: Progress = no_progress, hints: Hints = NO_HINTS) -> Dataset:
    """A named data set, a folder, a table, or a file of arrays. `./digits` is a folder."""
    path = home_path(source)
    if source in NAMED_SETS:
        _check_hints(hints)
        return read_digits() if source == "digits" else read_torchvision(source)
    if not (source and path.exists()):
        raise InputError(f"The data {source!r} does not exist. Give {_KINDS}.")
    listing: Listing | PixelTable | None = (
        None if hints.exact_classes or hints.images else list_imagenet(path, hints.labels)
    )
    if listing:
        _check_hints(hints, "labels")
    elif dataset := _read_packed(path, hints, progress):
        return dataset
    elif path.is_dir():
        _check_hints(hints)
        listing = list_folder(path, exact=hints.exact_classes)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        listing = list_table(path, hints)
        _check_hints(hints, *(["shape"] if isinstance(listing, PixelTable) else _OF_NAMES), *_OF_COLUMNS)
    else:
        raise InputError(f"The data {source!r} is of no kind that traso reads. Give {_KINDS}.")
    if isinstance(listing, PixelTable):
        from traso.data.pixel_tables import read_pixel_table

        return read_pixel_table(path, listing, hints, progress)
    return read_listing(replace(listing, pixel_range=hints.pixel_range), progress, skip=hints.skip_broken)


def _check_hints(hints: Hints, *taken: str) -> None:
    for name, source in _HINTS.items():
        if getattr(hints, name) and name not in taken:
            raise InputError(f"--{name.replace('_', '-')} goes with {source}.")


def _read_packed(path: Path, hints: Hints, progress: Progress) -> Dataset | None:
    """Read a file that holds many images, or a folder of such files. None for anything else."""
    files, pictures = [path], 0
    if path.is_dir():
        images, others = walk(path)
        if (pictures := sum(is_image_name(parts[-1]) for parts in images)) > _ILLUSTRATIONS:
            return None
        files = [path.joinpath(*parts) for parts in sorted(images + others) if not parts[-1].startswith(".")]
    beside = [] if pictures else [file for file in files if path in (file, file.parent)]
    if any(map(is_array_file, beside)):
        _check_hints(hints, *["labels"] * path.is_file())
        return read_array_files(path, hints, progress)
    parquet = [
        file for file in files if file.suffix.lower() == ".parquet" and (file == path or file.stem != "metadata")
    ]
    if parquet:
        from traso.data.parquet import read_parquet

        _check_hints(hints, *_OF_COLUMNS)
        return read_parquet(path, parquet, hints, progress)
    if path.is_file() and path.suffix.lower() == ".npz":
        _check_hints(hints)
        return read_npz(path, hints, progress)
    if batches := [file for file in beside if BATCH.fullmatch(file.name) or path.match("*.bin")]:
        _check_hints(hints)
        return read_cifar(batches, hints, progress)
    if matlab := [file for file in beside if file.suffix.lower() == ".mat"]:
        _check_hints(hints)
        return read_svhn(matlab, hints, progress)
    if any(PICKLED_BATCH.fullmatch(file.name) for file in beside):
        raise InputError(
            f"{path} is CIFAR's Python version, whose pickles could run code. Give its binary version, or cifar10."
        )
    return None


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
