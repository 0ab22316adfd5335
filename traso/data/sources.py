"""Everything that `import-data` reads."""

from dataclasses import dataclass
from pathlib import Path

from traso.callbacks import Progress, no_progress
from traso.data.array_files import is_array_file, read_array_files, read_npz
from traso.data.dataset import Dataset
from traso.data.files import read_listing
from traso.data.folders import image_files, list_folder
from traso.data.named import TORCHVISION_SETS, read_digits, read_torchvision
from traso.data.tables import list_table
from traso.disk import home_path
from traso.errors import InputError

NAMED_SETS = ("digits", *TORCHVISION_SETS)


@dataclass(frozen=True)
class Hints:
    """What a source does not say about itself."""

    labels: Path | None = None  # of an array file
    images: Path | None = None  # the folder that a table's names start from
    label_column: str | None = None
    skip_broken: bool = False


def read_dataset(source: str, progress: Progress = no_progress, hints: Hints | None = None) -> Dataset:
    """A named data set, a folder, a table of files, or a file of arrays. `./digits` is a folder."""
    path, hints = home_path(source), hints or Hints()
    suffix = path.suffix.lower() if path.is_file() else None
    is_table = suffix in (".csv", ".tsv", ".txt")
    if (hints.labels and not is_array_file(path)) or ((hints.images or hints.label_column) and not is_table):
        raise InputError("--labels goes with a .npy or IDX file, and --images and --label-column with a CSV file.")
    if source == "digits":
        return read_digits()
    if source in TORCHVISION_SETS:
        return read_torchvision(source)
    if suffix == ".npz":
        return read_npz(path, progress)
    if is_table:
        return read_listing(list_table(path, hints.images, hints.label_column), progress, skip=hints.skip_broken)
    is_folder = bool(source) and path.is_dir()
    if is_array_file(path) or (is_folder and any(map(is_array_file, path.iterdir())) and not image_files(path)):
        return read_array_files(path, hints.labels, progress)
    if is_folder:
        return read_listing(list_folder(path), progress, skip=hints.skip_broken)
    problem = "is of no kind that traso reads" if path.exists() else "does not exist"
    raise InputError(
        f"The data {source!r} {problem}. Give a folder; a .csv, .npz, .npy or IDX file; or {', '.join(NAMED_SETS)}."
    )
