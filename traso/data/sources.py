"""Everything that `import-data` reads."""

from pathlib import Path

from traso.callbacks import Progress, no_progress
from traso.data.arrays import TORCHVISION_SETS, read_digits, read_npz, read_torchvision
from traso.data.dataset import Dataset
from traso.data.folders import read_class_folders
from traso.errors import InputError

NAMED_SETS = ("digits", *TORCHVISION_SETS)


def read_dataset(source: str, progress: Progress = no_progress) -> Dataset:
    """A named data set, a folder of class folders, or a `.npz` file. `./digits` is a folder."""
    if source == "digits":
        return read_digits()
    if source in TORCHVISION_SETS:
        return read_torchvision(source)
    path = Path(source).expanduser()
    if source and path.is_dir():
        return read_class_folders(path, progress)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path)
    problem = "is of no kind that traso reads" if path.exists() else "does not exist"
    raise InputError(f"The data {source!r} {problem}. Give a folder, a .npz file, or one of: {', '.join(NAMED_SETS)}.")
