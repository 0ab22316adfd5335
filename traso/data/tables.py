"""A table of file names and labels, as a spreadsheet saves it."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from traso.data.dataset import Hints
from traso.data.files import Listing, as_text, is_image_name, subfolders
from traso.data.names import AS_WRITTEN, is_blank, missing_labels, one_spelling, some, whole_number
from traso.data.table_columns import Column, Columns, choose_columns
from traso.data.table_rows import PixelTable, read_rows
from traso.errors import InputError

log = logging.getLogger(__name__)
_ROWS_TRIED, _FOLDERS_TRIED = 20, 20
_LONGEST_PATH = 1024
# Grades such as 0.5 and 1.5 are classes.
_MOST_FRACTIONS = 10


def list_table(path: Path, hints: Hints) -> Listing | PixelTable:
    """List the files that a table names, with their labels and splits."""
    images, exact = hints.images, hints.exact_classes
    if images and not images.is_dir():
        raise InputError(f"{images} is no folder. Give --images the one that the names in {path} start from.")
    locate, places = _locator(), [[images]] if images else _places(path)

    # Many folders beside a table are its classes, and too many to search for every cell.
    likely = [root for roots in places if len(roots) <= _FOLDERS_TRIED for root in roots]

    @lru_cache(4096)
    def exists(cell: str) -> bool:
        return 0 < len(cell) < _LONGEST_PATH and any(locate(root, cell) for root in likely)

    if isinstance(table := read_rows(path, exists), PixelTable):
        return table
    header, rows = table
    columns, numbers = choose_columns(path, header, rows, exists, hints), [n for n, _ in rows]
    labels, targets = _labels_and_targets(path, columns, numbers, exact)
    root = images or _find_root(path, places, columns.file.cells[:_ROWS_TRIED], locate)
    splits, label_of, repeated = dict[str, dict[str, str]](), dict[str, str](), []
    target_of = dict[str, str]()
    for number, cell, label, split in zip(numbers, columns.file.cells, labels, columns.splits, strict=True):
        if not (name := locate(root, cell)) and is_blank(cell):
            raise InputError(f"Row {number} of {path} has no file. Fill it in, or delete the row.")
        name = name or cell
        if (earlier := label_of.setdefault(name, label)) != label:
            raise InputError(f"Row {number} of {path} gives {name} two labels, {earlier!r} and {label!r}. Keep one.")
        if targets and target_of.setdefault(name, targets[number]) != targets[number]:
            raise InputError(f"Row {number} of {path} gives {name} a second target. Keep one.")
        if name in splits.setdefault(split, {}):
            repeated.append(str(number))
        splits[split][name] = label
    if repeated:
        log.warning("Row(s) %s of %s repeat an earlier one, and count once.", some(repeated), path.name)
    return Listing(root, {split: list(entries.items()) for split, entries in splits.items()}, targets=target_of)


def _labels_and_targets(
    path: Path, columns: Columns, numbers: list[int], exact: bool
) -> tuple[list[str], dict[int, str]]:
    """Each row's label, and any targets by the row's number. Both are spelt in one way."""
    label, target = columns.label, columns.target
    if not target:
        return _labels(path, label, numbers, exact) if label else [""] * len(numbers), {}
    if not label:
        raise InputError(f"{path} has targets and no labels. Name those, with import-data --label-column.")
    if label.is_numeric != target.is_numeric:
        raise InputError(f"Of the columns {label} and {target} of {path}, one has numbers and one names. Use one kind.")
    both = _labels(path, replace(label, cells=[*label.cells, *target.cells]), 2 * numbers, exact)
    return both[: len(numbers)], dict(zip(numbers, both[len(numbers) :], strict=True))


def _labels(path: Path, column: Column, numbers: Sequence[int], exact: bool) -> list[str]:
    tidy = {value: whole_number(as_text(value)) for value in column.values}
    labels = [tidy[cell] for cell in column.cells]
    missing = {""} if exact else missing_labels(labels)
    for number, label in zip(numbers, labels, strict=True):
        if label in missing:
            found, otherwise = (f", only {label!r}", f" If that is a class, give {AS_WRITTEN}.") if label else ("", "")
            raise InputError(f"Row {number} of {path} has no label{found}. Fill it in, or delete the row.{otherwise}")
    if exact:
        return labels
    if column.is_numeric and sum(not name.lstrip("-").isdecimal() for name in set(labels)) > _MOST_FRACTIONS:
        raise InputError(f"Column {column} of {path} holds measurements. Name another, or give {AS_WRITTEN}.")
    names = one_spelling(labels)
    return [names[label] for label in labels]


def _places(path: Path) -> list[list[Path]]:
    """List where the files may be: beside the table, in a folder there, or where the command was started."""
    beside = subfolders(path.parent)
    return [[path.parent], [folder for folder in beside if folder.name == path.stem], beside, [Path()]]


def _find_root(
    path: Path, places: Sequence[Sequence[Path]], names: Sequence[str], locate: Callable[[Path, str], str | None]
) -> Path:
    for folders in places:
        counts = {folder: sum(bool(locate(folder, name)) for name in names) for folder in folders}
        most = max(counts.values(), default=0)
        best = [folder for folder, count in counts.items() if count == most > 0]
        if len(best) > 1:
            raise InputError(f"Both {best[0]} and {best[1]} have the files of {path}. Give import-data --images.")
        if best:
            return best[0]
    raise InputError(f"Cannot find {names[0]}, which {path} lists. Say where it is, with import-data --images DIR.")


def _locator() -> Callable[[Path, str], str | None]:
    """Make a finder of files, whose names may have Windows' slashes, other accents, or no ending: 7.0 for 7.png."""

    @cache
    def contents(folder: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        if not (Path(folder).is_dir() and os.access(folder, os.R_OK)):
            return found
        for name in os.listdir(folder):  # noqa: PTH208
            for key in {name, name.rpartition(".")[0] if is_image_name(name) else name}:
                found.setdefault(as_text(key), []).append(name)
        return found

    def locate(root: Path, name: str) -> str | None:
        return as_written(root, name) or (as_written(root, number) if (number := whole_number(name)) != name else None)

    def as_written(root: Path, name: str) -> str | None:
        found = Path()
        for part in Path(name.replace("\\", "/")).parts:
            matches = contents(str(root / found)).get(as_text(part), [])
            if len(matches) > 1 and part not in matches:
                raise InputError(f"{name} could be {matches[0]} or {matches[1]}. Give its whole name.")
            found /= matches[0] if len(matches) == 1 else part
        return found.as_posix() if (root / found).is_file() else None

    return locate
