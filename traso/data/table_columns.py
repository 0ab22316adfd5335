"""Which columns of a table hold the files, the labels and the splits."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from traso.data.dataset import Hints
from traso.data.files import is_image_name
from traso.data.names import class_key, is_blank, some, split_named, splits_mentioned, whole_number, words
from traso.data.pixels import Array
from traso.errors import InputError, check_choice

log = logging.getLogger(__name__)
Row = tuple[int, list[str]]  # its number in a spreadsheet, and its cells
# Headings without spaces or signs, the likeliest first.
_FILES = ("filepath", "imagepath", "imgpath", "path", "file", "filename", "imagename", "image", "img", "imageid")
_SURE_LABELS = ("label", "labels", "class", "classname")
_LABELS = (*_SURE_LABELS, "category", "target", "y")
# Words of a heading.
_OF_LABELS = {"label", "labels", "class", "classes", "category", "target", "truth", "gt"}
_NO_LABELS = {"width", "height", "size", "url", "date", "time", "confidence"}
_NO_LABELS |= {"note", "notes", "comment", "comments", "remark", "remarks"}
_OF_SPLITS = {"split", "splits", "subset", "partition", "set", "fold", "kfold", "usage"}
_PERHAPS_OF_SPLITS = {"phase", "stage", "mode", "part", "group", "dataset", "flag"}
_SHORT_SPLITS = {"tr", "trn", "te", "ts", "tst", "va", "vl", "learn", "check"}
# As FER-2013 names them, and as papers use them.
_FER_SPLITS = {"PublicTest": "validation", "PrivateTest": "test"}
_OF_FLAGS = {"is", "in", "for", "use", "used", "flag"}
_TRUTH = dict.fromkeys(("true", "1", "yes", "y", "t"), True) | dict.fromkeys(("false", "0", "no", "n", "f"), False)
_ROWS_TRIED, _FEW_ROWS, _MOST_SPLITS = 20, 10, 8
NO_COLUMN = "none"


@dataclass(frozen=True, eq=False)
class Column:
    number: int  # from 1
    heading: str | None  # None in a table without a header
    cells: Sequence[str]

    def __str__(self) -> str:
        return self.heading or str(self.number)

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells)

    @property
    def plain(self) -> str:
        return _plain(self.heading or "")

    @property
    def words(self) -> set[str]:
        return set(words(self.heading or ""))

    @property
    def is_numeric(self) -> bool:
        return all(map(is_number, self.values))

    @property
    def flagged_split(self) -> str | None:
        """The split that a heading such as is_valid marks."""
        name = " ".join(word for word in words(self.heading or "") if word not in _OF_FLAGS)
        return split_named(name) or split_named(self.plain.removeprefix("is"))


@dataclass(frozen=True)
class Columns:
    file: Column
    label: Column | None
    splits: list[str]  # of each row
    target: Column | None


def choose_columns(
    path: Path, header: Sequence[str], rows: Sequence[Row], exists: Callable[[str], bool], hints: Hints
) -> Columns:
    """Find the files, the labels and the splits. A hint names a column by its heading or number, or is "none"."""
    every = [
        Column(place + 1, header[place] if header else None, [cells[place] for _, cells in rows])
        for place in range(len(rows[0][1]))
    ]
    target = _named(every, hints.target_column)
    every = [column for column in every if column is not target]
    named = (_named(every, hints.label_column), _named(every, hints.split_column))
    rest = [column for column in every if column not in named and (any(column.values) or column.heading)]
    if not rest:
        raise InputError(f"{path} has no column left for the files. Name another as the labels or the splits.")
    every.remove(file := _file_column(rest, exists))
    label, splits = labels_and_splits(path, every, [number for number, _ in rows], hints)
    return Columns(
        file, label, splits or (["test"] * len(rows) if hints.split_column else _splits_in_paths(file)), target
    )


def labels_and_splits(
    path: Path, columns: Sequence[Column], numbers: Sequence[int], hints: Hints
) -> tuple[Column | None, list[str] | None]:
    """Find them among the columns that hold no images. `numbers` are those of the rows."""
    label, split = _named(columns, hints.label_column), _named(columns, hints.split_column)
    rest = [column for column in columns if column not in (label, split) and (any(column.values) or column.heading)]
    if hints.label_column is None:
        marks = [] if hints.split_column else [column for column in rest if _is_surely_split(column)]
        label = _label_column(path, [column for column in rest if column not in marks])
    rest = [column for column in rest if column is not label]
    marks = [split] if split else [] if hints.split_column else _split_columns(rest)
    readings = [_splits(path, column, numbers) for column in marks]
    if other := next((column for column, own in zip(marks, readings, strict=True) if own != readings[0]), None):
        raise InputError(
            f"The columns {marks[0]} and {other} of {path} give different splits. "
            "Say which holds, with import-data --split-column."
        )
    if unused := [str(column) for column in rest if column not in marks and any(column.values)]:
        log.warning("The column(s) %s of %s are not used.", some(unused), path.name)
    return label, next(iter(readings), None)


def as_labels(path: Path, cells: Mapping[str, Sequence[str]]) -> dict[str, Array]:
    """Each split's labels: as numbers if all are, and else as names."""
    tidy = {cell: whole_number(cell) for own in cells.values() for cell in own}
    if "" in tidy:
        raise InputError(f"A row of {path} has no label. Fill it in, or delete the row.")
    kind = np.int64 if all(re.fullmatch(r"-?\d{1,15}", label) for label in tidy.values()) else np.str_
    return {split: np.array([tidy[cell] for cell in own]).astype(kind) for split, own in cells.items()}


def is_heading(cells: Sequence[str]) -> bool:
    return any(_plain(cell) in ("id", *_FILES, *_LABELS) for cell in cells)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", cell, re.IGNORECASE))


def _named(columns: Sequence[Column], name: str | None) -> Column | None:
    if name is None:
        return None
    if len(found := [column for column in columns if column.heading == name]) > 1:
        raise InputError(f"Columns {found[0].number} and {found[1].number} are both {name!r}. Give the number of one.")
    if found or name == NO_COLUMN:
        return next(iter(found), None)
    if numbered := [column for column in columns if name.isdecimal() and column.number == int(name)]:
        return numbered[0]
    return _named(columns, check_choice(name, [str(column) for column in columns], "column"))


def _file_column(columns: Sequence[Column], exists: Callable[[str], bool]) -> Column:
    def merit(column: Column) -> tuple[bool, int, bool, int, bool]:
        tried = column.cells[:_ROWS_TRIED]
        rank = -_FILES.index(column.plain) if column.plain in _FILES else -len(_FILES)
        # Labels and row numbers can pass for names without endings, such as that of 3.png.
        found = sum(map(exists, set(tried)))
        return (
            column.plain not in _LABELS and column.heading != "" and found > 0,
            rank,
            any(map(is_image_name, tried)),
            found,
            column.plain == "id",
        )

    return max(columns, key=merit)


def _label_column(path: Path, columns: Sequence[Column]) -> Column | None:
    # Neither ids and sizes, nor the row numbers that pandas writes without a heading.
    columns = [
        column
        for column in columns
        if column.plain in _LABELS
        or (any(column.values) and column.plain not in ("id", "index") and column.words.isdisjoint(_NO_LABELS))
        if not (column.heading == "" or column.plain.startswith("unnamed")) or len(column.values) < len(column.cells)
    ]
    headed = [c for c in columns if c.plain in _LABELS or (c.words & _OF_LABELS and _could_be_labels(c))]
    headed = [column for column in headed if any(column.values)] or headed
    headed.sort(key=lambda column: _LABELS.index(column.plain) if column.plain in _LABELS else len(_LABELS))
    others = _without_sizes([column for column in columns if column not in headed and _could_be_labels(column)])
    found = headed if headed and headed[0].plain in _SURE_LABELS else [*headed, *others]
    if rivals := [column for column in found[1:] if not _same_classes(found[0], column)]:
        raise InputError(
            f"The columns {some(map(str, [found[0], *rivals]), 12)} of {path} could each hold the labels. "
            f"Say which does, as in import-data --label-column {_quoted(found[0])}."
        )
    # A list with one image of each class repeats nothing.
    if not found and len(columns) == 1 and (columns[0].heading is None or columns[0].words & _OF_LABELS):
        return columns[0]
    if columns and not found:
        raise InputError(
            f"Cannot tell whether a column of {path} ({some(map(str, columns), 12)}) holds labels. "
            f"Name it with import-data --label-column, or give --label-column {NO_COLUMN}."
        )
    if found and found[0].heading and found[0].plain not in _LABELS:
        log.warning("The labels are taken from the column %r of %s.", found[0].heading, path.name)
    return next(iter(found), None)


def _could_be_labels(column: Column) -> bool:
    """Whether its values repeat, unlike ids, and are whole, unlike measurements."""
    repeats = len(column.values) < len(column.cells) or len(column.cells) < _FEW_ROWS
    whole = not column.is_numeric or all(class_key(value).lstrip("-").isdecimal() for value in column.values)
    return whole and repeats


def _without_sizes(columns: list[Column]) -> list[Column]:
    """Drop the bounding box, or the sizes that never change, which may follow the names where there is no header."""
    if not columns or columns[0].heading is not None or columns[0].is_numeric:
        return columns
    if len(columns) == 5 and all(column.is_numeric for column in columns[1:]):
        return columns[:1]
    return [
        column for column in columns if not (column.is_numeric and len(column.values) == 1 < len(columns[0].values))
    ]


def _same_classes(one: Column, other: Column) -> bool:
    """Whether they are copies, or a class's index and its name."""
    if one.cells == other.cells:
        return True
    paired = len(set(zip(one.cells, other.cells, strict=True))) == len(one.values) == len(other.values)
    # Columns that repeat nothing are paired by chance.
    return paired and (one.plain in _LABELS or len(one.values) < len(one.cells)) and one.is_numeric != other.is_numeric


def _is_surely_split(column: Column) -> bool:
    if column.plain in _LABELS:
        return False
    is_headed = column.words & _OF_SPLITS or re.search("train|test|val(id|$)|split|h[eo]ldout", column.plain)
    # A date of testing, or the usage of a garment, has other values.
    is_marked = all(class_key(value) in _TRUTH or value.isdecimal() or is_blank(value) for value in column.values)
    is_marked = (is_marked and len(column.values) <= 2 * _MOST_SPLITS) or any(map(splits_mentioned, column.values))
    if "split" in column.plain or (is_headed and is_marked and not column.words & _OF_LABELS):
        return True
    splits = {split_named(value) for value in column.values}
    return None not in splits or len(splits - {None}) > (0 if column.words & _PERHAPS_OF_SPLITS else 1)


def _split_columns(columns: Sequence[Column]) -> list[Column]:
    """Find the columns of splits under any heading, since training images must never be taken for test images."""

    def is_perhaps_split(column: Column) -> bool:
        if len(column.values) > _MOST_SPLITS:
            return False
        marked = any(splits_mentioned(value) and not is_image_name(value) for value in column.values)
        marked = marked or (len(column.values) > 1 and {value.lower() for value in column.values} <= _SHORT_SPLITS)
        numbered = len(column.values) > 1 and {class_key(value) for value in column.values} <= {"0", "1", "2"}
        vague = column.heading is None or column.words & _PERHAPS_OF_SPLITS
        return marked or bool(numbered and vague)

    columns = [column for column in columns if not column.words & _OF_LABELS or _is_surely_split(column)]
    sure = list(filter(_is_surely_split, columns))
    # Beside a column that sets the training images apart, one of folds is only a remark.
    clear = [column for column in sure if None not in (own := set(_meanings(column).values())) and len(own) > 1]
    return clear or sure or list(filter(is_perhaps_split, columns))


def _meanings(column: Column) -> dict[str, str | None]:
    """The split that each of its values stands for."""
    meanings = {value: split_named(value) or _FER_SPLITS.get(value) for value in column.values}
    if flagged := column.flagged_split:
        sides = {True: flagged, False: "test" if flagged == "train" else "train"}
        meanings |= {value: sides[_TRUTH[key]] for value in column.values if (key := class_key(value)) in _TRUTH}
    return meanings


def _splits(path: Path, column: Column, numbers: Sequence[int]) -> list[str]:
    meanings, flagged = _meanings(column), column.flagged_split
    for number, cell in zip(numbers, column.cells, strict=True):
        if meanings[cell] is None:
            problem = "has no split" if is_blank(cell) else f"has the unknown split {cell!r}"
            heading = ", or head a column of 0 and 1 is_train or is_test" if is_number(cell) and not flagged else ""
            raise InputError(
                f"Row {number} of {path} {problem} in column {column}. Write train, val or test{heading}. "
                f"Or name another column with import-data --split-column, or give --split-column {NO_COLUMN}."
            )
    return [str(meanings[cell]) for cell in column.cells]


def _splits_in_paths(file: Column) -> list[str]:
    """The splits that a folder names in every path, as in train/cat/1.png; else all is test."""
    folders = [re.split(r"[/\\]", cell)[:-1] for cell in file.cells]
    for level in zip(*folders, strict=False):
        if None not in (splits := [split_named(name) for name in level]):
            return list(map(str, splits))
    return ["test"] * len(file.cells)


def _quoted(column: Column) -> str:
    return str(column) if re.fullmatch(r"\w+", str(column)) else str(column.number)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
