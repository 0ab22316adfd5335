"""Everything that `import-data` reads."""

from dataclasses import dataclass, replace
from pathlib import Path

from traso.callbacks import Progress, no_progress
from traso.data.array_files import is_array_file, read_array_files, read_npz
from traso.data.dataset import Dataset
from traso.data.files import read_listing
from traso.data.folders import list_folder
from traso.data.named import TORCHVISION_SETS, read_digits, read_torchvision
from traso.data.pixels import PixelRange
from traso.data.tables import list_table
from traso.data.walking import is_image_name, walk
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
    split_column: str | None = None
    pixel_range: PixelRange | None = None  # of arrays, and of files with more than 8 bits
    exact_classes: bool = False  # every folder and every spelling of a label is a class


def read_dataset(source: str, progress: Progress = no_progress, hints: Hints | None = None) -> Dataset:
    """A named data set, a folder, a table of files, or a file of arrays. `./digits` is a folder."""
    path, hints = home_path(source), hints or Hints()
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
    pixel_range, exact, is_folder = hints.pixel_range, hints.exact_classes, bool(source) and path.is_dir()
    if suffix == ".npz":
        return read_npz(path, progress, pixel_range=pixel_range, exact=exact)
    if is_array_file(path) or (is_folder and _holds_arrays(path)):
        return read_array_files(path, hints.labels, progress, pixel_range=pixel_range, exact=exact)
    if is_table or is_folder:
        listing = (
            list_table(path, hints.images, hints.label_column, hints.split_column, exact=exact)
            if is_table
            else list_folder(path, exact=exact)
        )
        return read_listing(replace(listing, pixel_range=pixel_range), progress, skip=hints.skip_broken)
    problem = "is of no kind that traso reads" if path.exists() else "does not exist"
    raise InputError(
        f"The data {source!r} {problem}. Give a folder; a .csv, .npz, .npy or IDX file; or {', '.join(NAMED_SETS)}."
    )


def _holds_arrays(folder: Path) -> bool:
    return any(map(is_array_file, folder.iterdir())) and not any(is_image_name(parts[-1]) for parts in walk(folder)[0])
