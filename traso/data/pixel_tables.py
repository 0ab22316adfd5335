"""A table with a row of pixels for each image."""

import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from traso.callbacks import Progress
from traso.data.arrays import from_arrays
from traso.data.dataset import Dataset, Hints
from traso.data.ondisk import stacked
from traso.data.pixels import Array, Stack
from traso.data.table_columns import NO_COLUMN, Column, as_labels, is_number, labels_and_splits
from traso.data.table_rows import PixelTable
from traso.errors import InputError, blame_input

_VALUES_AT_ONCE, _VALUES_TRIED = 1 << 21, 1 << 20
# A reading is clearly right where its images are at most this rough, as a share of another's.
_CLEARLY = 0.85
_SHORTEST_SIDE = 4
_LEAST_LIKENESS = 0.3
_GIVE_SHAPE = "Give import-data --shape, in the order of the values: H,W for grey, else H,W,3 or 3,H,W."


def read_pixel_table(path: Path, table: PixelTable, hints: Hints, progress: Progress) -> Dataset:
    """Read pixels that have a column each, or share a cell. The other columns are read as in a table of files."""
    with blame_input(f"Cannot read {path} as a table of pixels"):
        header = table.first_row if _is_header(table.first_row, table.second_row) else None
        places = _pixel_columns(path, table, header, hints)
        others = {place: list[str]() for place in range(len(table.first_row)) if place not in places}

        def rows() -> Iterator[Array]:
            for piece in _pieces(table, header, list(others)):
                for place, cells in others.items():
                    cells += piece[place].fillna("").str.strip().tolist()
                yield _pixels(path, piece[places], bool(header))

        flat = stacked(rows())
    count, start = flat.shape[0], 2 if header else 1
    columns = [Column(place + 1, header[place] if header else None, cells) for place, cells in others.items()]
    unnamed = [column for column in columns if column.heading is None or column.heading.isdecimal()]
    if len(unnamed) == 1 and not (hints.label_column or hints.split_column):
        hints = replace(hints, label_column=str(unnamed[0]))
    label, splits = labels_and_splits(path, columns, range(start, start + count), hints)
    shape = hints.shape or _shape(path, flat[: max(2, _VALUES_TRIED // flat.shape[1])])
    if math.prod(shape) != flat.shape[1]:
        raise InputError(f"The rows of {path} have {flat.shape[1]} values, and --shape asks for {math.prod(shape)}.")
    marks = np.array(splits or ["test"] * count)
    rows_of = {str(split): np.flatnonzero(marks == split) for split in np.unique(marks)}
    labels = (
        as_labels(path, {name: [label.cells[row] for row in own.tolist()] for name, own in rows_of.items()})
        if label
        else {}
    )
    made: dict[str, tuple[Stack, Array | None]] = {}
    for name, own in rows_of.items():
        parts = np.array_split(own, math.ceil(len(own) * flat.shape[1] / _VALUES_AT_ONCE))
        made[name] = (stacked(flat[part].reshape(len(part), *shape) for part in parts), labels.get(name))
    return from_arrays(made, (), hints, progress)


def _is_header(first: Sequence[str], second: Sequence[str]) -> bool:
    # pandas and R number the columns that have no names.
    numbers = [cell for cell in first if is_number(cell)]
    counting = ([*map(str, range(start, start + len(numbers)))] for start in (0, 1))
    is_numbered = len(numbers) >= _SHORTEST_SIDE**2 and numbers in counting
    return is_numbered or _count_values(first) < _count_values(second) / 2


def _count_values(cells: Sequence[str]) -> int:
    return sum(is_number(value) for cell in cells for value in cell.split())


def _pieces(table: PixelTable, header: Sequence[str] | None, as_text: Sequence[int]) -> Iterator[pd.DataFrame]:
    with pd.read_csv(
        io.BytesIO(table.content), sep=r"\s+" if table.delimiter == " " else table.delimiter,
        decimal="," if table.delimiter == ";" else ".", header=0 if header else None, names=range(len(table.first_row)),
        dtype=dict.fromkeys(as_text, str), keep_default_na=False, na_values=[""], skipinitialspace=True,
        chunksize=max(1, _VALUES_AT_ONCE // _count_values(table.second_row)), low_memory=False,
    ) as pieces:  # fmt: skip
        yield from pieces


def _pixel_columns(path: Path, table: PixelTable, header: Sequence[str] | None, hints: Hints) -> list[int]:
    """The places of the columns that hold the pixels."""
    if shared := [place for place, cell in enumerate(table.second_row) if _count_values([cell]) >= _SHORTEST_SIDE**2]:
        return shared[:1]
    places = list(range(len(table.first_row)))
    if header:
        # Such as pixel0, pixel1 and so on, or 1x1, 1x2.
        patterns = [re.sub(r"\d+", "0", heading) for heading in header]
        ((commonest, _),) = Counter(patterns).most_common(1)
        places = [place for place in places if patterns[place] == commonest]
        # Numbered columns have their labels among them, unless another column is named.
        if commonest != "0" or any(re.search(r"\D", heading) for heading in header):
            return places
    names = [header[place] if header else str(place + 1) for place in places]
    if hints.label_column is not None:
        return [place for place, name in zip(places, names, strict=True) if name != hints.label_column]
    # All rows, since a table that is sorted by class starts with one label.
    ends = pd.concat(piece[[*places[:2], *places[-2:]]] for piece in _pieces(table, header, []))
    return _without_label(path, places, names, ends, hints)


def _without_label(path: Path, places: list[int], names: list[str], ends: pd.DataFrame, hints: Hints) -> list[int]:
    """Tell from their number whether columns without names have a label, and from their values at which end."""
    whole, but_one = (
        n == math.prod(hints.shape) if hints.shape else bool(_squares(n)) for n in (len(places), len(places) - 1)
    )
    if whole and not but_one:
        return places
    if not (whole or but_one):
        raise InputError(f"The rows of {path} have {len(places)} cells, which make no square image. {_GIVE_SHAPE}")
    first, last = (_label_likeness(ends[own], ends[beside]) for own, beside in (places[:2], places[:-3:-1]))
    if whole or max(first, last) <= max(2 * min(first, last), _LEAST_LIKENESS):
        raise InputError(
            f"Cannot tell which column of {path} holds the labels. Give import-data --label-column with its name, "
            f"such as {names[0]} or {names[-1]}, or {NO_COLUMN}."
        )
    return places[1:] if first > last else places[:-1]


def _label_likeness(column: pd.Series, neighbour: pd.Series) -> float:
    """Near 1 for labels. A corner's pixel hardly varies, or varies with its neighbour."""
    if not pd.api.types.is_numeric_dtype(column):
        return math.inf
    if column.nunique() < 2 or (column % 1).any():
        return 0.0
    alike = abs(column.corr(neighbour)) if neighbour.nunique() > 1 else 0
    return float((1 - column.value_counts(normalize=True).max()) * (1 - alike))


def _pixels(path: Path, cells: pd.DataFrame, has_header: bool) -> Array:
    if cells.shape[1] == 1:
        cells = cells.iloc[:, 0].str.split(expand=True)
    values = cells.to_numpy(np.float32, na_value=np.nan)
    if (gaps := np.isnan(values).any(1)).any():
        raise InputError(
            f"Row {cells.index[gaps.argmax()] + 1 + has_header} of {path} lacks pixels. It may be cut off."
        )
    return values


def _squares(count: int) -> list[tuple[int, ...]]:
    """The shapes of a square image of so many values."""
    if (side := math.isqrt(count)) ** 2 == count:
        return [(side, side)]
    return [(side, side, 3), (3, side, side)] if 3 * (side := math.isqrt(count // 3)) ** 2 == count else []


def _shape(path: Path, rows: Array) -> tuple[int, ...]:
    """The square that the rows make. Neighbours are alike, which shows the order of colours, or a wrong width."""
    if not (squares := sorted(_squares(count := rows.shape[1]), key=lambda shape: _roughness(rows, shape))):
        raise InputError(f"The rows of {path} have {count} pixels, which make no square image. {_GIVE_SHAPE}")
    best, *others = squares
    if others and _roughness(rows, best) >= _CLEARLY * _roughness(rows, others[0]):
        raise InputError(f"Cannot tell in which order the rows of {path} have their colours. {_GIVE_SHAPE}")
    area, axis = best[1] ** 2, int(best[0] != best[1])
    for height in range(_SHORTEST_SIDE, area // _SHORTEST_SIDE + 1):
        oblong = (*best[:axis], height, area // height, *best[axis + 2 :])
        if not area % height and _roughness(rows, oblong) < _CLEARLY * _roughness(rows, best):
            raise InputError(f"The images of {path} do not seem to be square. {_GIVE_SHAPE}")
    return best


def _roughness(rows: Array, shape: tuple[int, ...]) -> float:
    """The mean difference between a pixel and the one below it."""
    axis = 2 if len(shape) == 3 and shape[0] == 3 else 1
    return float(np.abs(np.diff(rows.reshape(-1, *shape), axis=axis)).mean())
