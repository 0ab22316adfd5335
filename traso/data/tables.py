"""A table of file names and labels, as a spreadsheet saves it."""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from traso.data.dataset import SPLIT_NAMES
from traso.data.files import Listing, as_text
from traso.data.folders import is_image_name, subfolders
from traso.errors import InputError, blame_input, check_choice, look_up
from traso.texts import read_text

log = logging.getLogger(__name__)
# For each column, the headings that mean it, without spaces or signs. The first one that is there wins.
_HEADINGS = {
    "file": ("filepath", "imagepath", "imgpath", "path", "file", "filename", "imagename", "image", "img", "imageid"),
    "label": ("label", "labels", "class", "classname", "category", "target", "y"),
    "split": ("split", "subset", "partition", "isvalid"),
}
_NO_LABELS = ("id", "index", "width", "height", "size", "url")
_MISSING = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "#REF!", "#VALUE!")
# fastai marks its validation images with a truth value.
_IS_VALID = dict.fromkeys(("true", "1"), "validation") | dict.fromkeys(("false", "0"), "train")
_ROWS_TRIED = 20
Row = tuple[int, list[str]]  # its number in a spreadsheet, and its cells


def list_table(path: Path, images: Path | None = None, label_column: str | None = None) -> Listing:
    rows = _read_rows(path)
    header = rows.pop(0)[1] if _has_header(rows) else []
    if not rows:
        raise InputError(f"{path} lists no images.")
    columns = _columns(path, header, rows, label_column)
    locate = _locator()
    split_names = _IS_VALID if header and _plain(header[columns.get("split", 0)]) == "isvalid" else SPLIT_NAMES
    root = images or _find_root(path, [cells[columns["file"]] for _, cells in rows[:_ROWS_TRIED]], locate)
    splits: dict[str, dict[str, str]] = {}
    for number, cells in rows:
        own = {role: cells[column] for role, column in columns.items()}
        if empty := [role for role, cell in own.items() if cell in _MISSING]:
            raise InputError(f"Row {number} of {path} has no {empty[0]}. Fill it in, or delete the row.")
        name = locate(root, own["file"]) or own["file"]
        # A spreadsheet turns a column of whole numbers into "3.0" or "3,0".
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", as_text(own.get("label", "")))
        split = look_up(own.get("split", "test").lower(), split_names, f"split in row {number}:")
        if (earlier := splits.setdefault(split, {}).setdefault(name, label)) != label:
            raise InputError(f"{path} gives {name} two labels, {earlier!r} and {label!r}. Keep one.")
    return Listing(root, {split: list(entries.items()) for split, entries in splits.items()})


def _read_rows(path: Path) -> list[Row]:
    with blame_input(f"Cannot read {path} as a table", "Save it as CSV."):
        # Excel takes a first line such as "sep=;" as a hint.
        text = re.sub(r'\A"?sep=."?[\r\n]+', "", read_text(path))
        first = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
        table = csv.reader(io.StringIO(text, newline=""), delimiter=max("\t;,", key=first.count), skipinitialspace=True)
        rows = [(number, [cell.strip() for cell in cells]) for number, cells in enumerate(table, 1)]
    rows = [(number, cells) for number, cells in rows if any(cells)]
    if not rows:
        raise InputError(f"{path} is empty.")
    width = len(rows[0][1])
    if long := [number for number, cells in rows if any(cells[width:])]:
        raise InputError(f"Row {long[0]} of {path} has more cells than the first. Put names with commas in quotes.")
    return [(number, (cells + [""] * width)[:width]) for number, cells in rows]


def _has_header(rows: Sequence[Row]) -> bool:
    first = rows[0][1]
    known = {"id", *(heading for headings in _HEADINGS.values() for heading in headings)}
    names_below = any(is_image_name(cell) for _, cells in rows[1:2] for cell in cells)
    return not any(map(is_image_name, first)) and (names_below or not known.isdisjoint(map(_plain, first)))


def _columns(path: Path, header: list[str], rows: Sequence[Row], label_column: str | None) -> dict[str, int]:
    headings, first = [_plain(heading) for heading in header] or ["?"] * len(rows[0][1]), rows[0][1]
    values = [{cells[column].lower() for _, cells in rows} for column in range(len(first))]
    found = {
        role: headings.index(known[0])
        for role, names in _HEADINGS.items()
        if (known := [name for name in names if name in headings])
    }
    if label_column:
        found["label"] = header.index(check_choice(label_column, header, "column"))
    # Neither an empty column, nor the row numbers that pandas writes without a heading.
    rest = [n for n in range(len(first)) if any(values[n]) and headings[n] and n not in found.values()]
    if "file" not in found and rest:
        found["file"] = max(rest, key=lambda column: (is_image_name(first[column]), headings[column] == "id"))
        rest.remove(found["file"])
    # Under whatever heading, since its training images must never be taken for test images.
    if "split" not in found and (splits := [n for n in rest if values[n] <= SPLIT_NAMES.keys()]):
        found["split"] = rest.pop(rest.index(splits[0]))
    rest = [column for column in rest if headings[column] not in _NO_LABELS]
    if "label" not in found and len(rest) == 1 and (not header or len(values[rest[0]]) < len(rows) or len(rows) < 10):
        found["label"] = rest[0]
        if header:
            log.warning("The labels are taken from the column %r of %s.", header[rest[0]], path.name)
    if "file" not in found or ("label" not in found and rest):
        raise InputError(
            f"Cannot tell which columns of {path} ({', '.join((header or first)[:12])}) hold the files and the labels. "
            "Head them file and label, or give import-data --label-column."
        )
    return found


def _find_root(path: Path, names: Sequence[str], locate: Callable[[Path, str], str | None]) -> Path:
    """Beside the table, else in the one folder there that has the files, else where the command was started."""
    beside = subfolders(path.parent)
    for places in ([path.parent], [folder for folder in beside if folder.name == path.stem], beside, [Path()]):
        counts = {folder: sum(bool(locate(folder, name)) for name in names) for folder in places}
        best = [folder for folder, count in counts.items() if count == max(counts.values()) > 0]
        if len(best) > 1:
            raise InputError(f"Both {best[0]} and {best[1]} have the files of {path}. Give import-data --images.")
        if best:
            return best[0]
    raise InputError(f"Cannot find {names[0]}, which {path} lists. Say where it is, with import-data --images DIR.")


def _locator() -> Callable[[Path, str], str | None]:
    """A name may have Windows' slashes, other accents than the disk's, or no ending."""

    @cache
    def contents(folder: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
            for key in {name, name.rpartition(".")[0] if is_image_name(name) else name}:
                found.setdefault(as_text(key), []).append(name)
        return found

    def locate(root: Path, name: str) -> str | None:
        found = Path()
        for part in Path(name.replace("\\", "/")).parts:
            matches = contents(str(root / found)).get(as_text(part), [])
            if len(matches) > 1 and part not in matches:
                raise InputError(f"{name} could be {matches[0]} or {matches[1]}. Give its whole name.")
            found /= matches[0] if len(matches) == 1 else part
        return found.as_posix() if os.path.isfile(root / found) else None  # noqa: PTH113

    return locate


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
