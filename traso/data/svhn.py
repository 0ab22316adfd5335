"""SVHN's cropped digits, in MATLAB files."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from traso.callbacks import Progress
from traso.data.arrays import from_arrays
from traso.data.dataset import Dataset, Hints
from traso.data.names import some, splits_mentioned
from traso.data.pixels import Array
from traso.errors import InputError, blame_input

log = logging.getLogger(__name__)
# SciPy reads an array whole. SVHN's largest has 1.6 GB.
_MOST_BYTES = 4 << 30


def read_svhn(paths: Sequence[Path], hints: Hints, progress: Progress) -> Dataset:
    """Read one file, or those of a folder that are named for a split."""
    chosen: dict[str, Path] = {"test": paths[0]} if len(paths) == 1 else {}
    for path in paths if len(paths) > 1 else ():
        for split in splits_mentioned(path.stem):
            if (first := chosen.setdefault(split, path)) != path:
                raise InputError(f"Both {first} and {path.name} could be the {split} split. Give one.")
    if not chosen:
        raise InputError(f"The .mat files in {paths[0].parent} are named for no split. Give one.")
    if unused := [path.name for path in paths if path not in chosen.values()]:
        log.warning("Passed over %s, of no split that traso knows.", some(unused))
    splits = {split: _digits(path) for split, path in chosen.items()}
    return replace(from_arrays(splits, [*map(str, range(10))], hints, progress), flips=False)


def _digits(path: Path) -> tuple[Array, Array]:
    from scipy.io import loadmat, whosmat

    with blame_input(f"Cannot read {path} as a .mat file of SVHN", "It may be cut off."):
        found = {name: (shape, kind) for name, shape, kind in whosmat(path)}
        (shape, kind), (of_labels, _) = (found.get(name, ((), "")) for name in "Xy")
        if (
            shape[:3] != (32, 32, 3)
            or kind != "uint8"
            or math.prod(of_labels) != math.prod(shape[3:])
            or "y" not in found
        ):
            raise InputError(
                f"{path} holds {some(found) or 'nothing'}, and not SVHN's X of 32×32×3×N bytes with its y. "
                "It may be cut off. Save other arrays as a .npz file."
            )
        if math.prod(shape) > _MOST_BYTES:
            raise InputError(f"{path} has over {_MOST_BYTES >> 30} GiB of images. Save them as a .npy file.")
        arrays = loadmat(path, variable_names=["X", "y"])
    labels = arrays["y"].ravel()
    # The digit 0 is stored as 10.
    return arrays["X"].reshape(32, 32, 3, -1).transpose(3, 2, 0, 1), labels * (labels != 10)
