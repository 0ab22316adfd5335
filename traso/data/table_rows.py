"""The header and the rows of a table that lists image files."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from traso.data.files import IMAGE_ENDING, is_image_name
from traso.data.names import is_blank, some
from traso.data.table_columns import Row, is_heading, is_number
from traso.errors import InputError, blame_input
from traso.texts import read_text

log = logging.getLogger(__name__)
Exists = Callable[[str], bool]  # whether a cell names a file
_LINES_TRIED = 50
_FEWEST_PIXELS = 16
_LEADING_NAME = re.compile(rf'^[^"]*?{IMAGE_ENDING}(?=\s|$)', re.IGNORECASE)


@dataclass(frozen=True)
class PixelTable:
    """A table that turned out to hold pixels, and to name no files."""

    content: bytes
    delimiter: str
    first_row: list[str]
    second_row: list[str]  # or the only one


def read_rows(path: Path, exists: Exists) -> tuple[list[str], list[Row]] | PixelTable:
    """The header, which is empty if there is none, and the rows below it, all of one width."""

    def names_file(cells: Sequence[str]) -> bool:
        if any(map(is_image_name, cells)):
            return not _is_comment(cells) or any(map(exists, cells))
        # The heading "image" is no name of image.png.
        return not is_heading(cells) and any(map(exists, cells))

    with blame_input(f"Cannot read {path} as a table", "Save it as CSV."):
        # Excel takes a first line such as "sep=;" as a hint.
        text = re.sub(r'\A"?sep=.?"?[,;\t]*(?=[\r\n])', "", read_text(path))
        delimiter = _delimiter(text, exists)
        top = list(islice(_rows(text, delimiter, exists), _LINES_TRIED))
        if not top:
            raise InputError(f"{path} is empty.")
        first = next((place for place, (_, cells) in enumerate(top) if names_file(cells)), None)
        if _holds_pixels(cells_on_top := [cells for _, cells in top], exists):
            return PixelTable(text.encode(), delimiter, cells_on_top[0], cells_on_top[min(1, len(top) - 1)])
        header, start = _header(top, first)
        rows, notes = [], [number for number, cells in top[:start] if cells is not header]
        for number, cells in islice(_rows(text, delimiter, exists), start, None):
            # Tables that were joined end to end repeat their header.
            if cells == header or (_is_comment(cells) and not names_file(cells)):
                notes.append(number)
            else:
                rows.append((number, cells))
    if not rows:
        raise InputError(f"{path} lists no images.")
    if notes:
        log.warning("Passed over row(s) %s of %s, as titles or comments.", some(map(str, notes)), path.name)
    if header and not is_heading(header) and not any(map(is_image_name, rows[0][1])):
        log.warning("%s in %s is taken for its header, since it names no file.", some(header), path.name)
    width = len(header) or _usual_width(cells for _, cells in rows)
    if delimiter == " " and not header:
        # Spaces leave no cell empty, so a longer row has a label of several words.
        width = min((len(cells) for _, cells in rows if len(cells) > 1), default=1)
    if long := [number for number, cells in rows if any(cells[width:])]:
        between = "spaces" if delimiter == " " else repr(delimiter)
        raise InputError(
            f"Row {long[0]} of {path} has more cells than {'its header' if header else 'the others'}. "
            f"Put names that have {between} in quotes{', or give each column a heading' if header else ''}."
        )
    header = [header[0].lstrip("# "), *header[1:]] if header else []
    return header, [(number, (cells + [""] * width)[:width]) for number, cells in rows]


def _rows(text: str, delimiter: str, exists: Exists) -> Iterator[Row]:
    lines: Iterable[str] = io.StringIO(text, newline="")
    if delimiter == " ":
        lines = (_name_quoted(line.strip().replace("\t", " "), exists) for line in lines)
    for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
        if any(cells := [cell.strip() for cell in cells]):
            yield number, cells[1:] if delimiter == " " and cells[0] == "#" and is_heading(cells[1:]) else cells


def _name_quoted(line: str, exists: Exists) -> str:
    """Quote a file's name that has a space. Where spaces part the cells, only the disk can tell."""
    return _LEADING_NAME.sub(lambda name: f'"{name[0]}"' if " " in name[0] and exists(name[0]) else name[0], line)


def _delimiter(text: str, exists: Exists) -> str:
    """The one that sets most names of files apart, and then the one that gives most rows of one width."""

    def merit(delimiter: str) -> tuple[int, int, bool]:
        rows = [cells for _, cells in islice(_rows(text, delimiter, exists), _LINES_TRIED)]
        width = _usual_width(rows)
        even = sum(len(cells) == width > 1 for cells in rows)
        return sum(any(map(exists, cells)) for cells in rows), even * (delimiter != " "), width > 1

    return max("\t;,| ", key=merit)


def _usual_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(len(cells) for cells in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header(top: Sequence[Row], first: int | None) -> tuple[list[str], int]:
    """The header, and the place where the rows start. `first` is that of the first row that names a file."""
    rows = [cells for _, cells in top]
    above = rows[:first]
    filled = _usual_width([cell for cell in cells if cell] for cells in rows[first:])
    full = [place for place, cells in enumerate(above) if sum(map(bool, cells)) >= min(filled, 2)]
    if known := [place for place in full if is_heading(rows[place])]:
        place = max(known, key=lambda place: (not _is_comment(rows[place]), len(rows[place]) >= filled, place))
        if not _is_comment(rows[place]) or len(rows[place]) == len(rows[-1]):
            return rows[place], place + 1
    full = [place for place in full if not _is_comment(rows[place])]
    if not full:
        return [], len(above)
    # The row of a missing file shares its label with others, and a header shares nothing.
    place = full[-1] if first is not None and any(map(is_image_name, rows[first])) else full[0]
    if rows[place] == [str(n) for n in range(len(rows[place]))]:  # as pandas heads columns without names
        return [], place + 1
    below = [cells for cells in rows[place + 1 :] if cells != rows[place]]
    if first is None or any(a == b != "" for cells in below for a, b in zip(rows[place], cells, strict=False)):
        return [], full[0]
    return rows[place], place + 1


def _is_comment(cells: Sequence[str]) -> bool:
    # #N/A and #REF! are values.
    return cells[0].startswith("#") and not (cells[0].strip("#") and is_blank(cells[0]) and cells[0][1].isalpha())


def _holds_pixels(rows: Sequence[Sequence[str]], exists: Exists) -> bool:
    last, starts = (
        max(reversed(rows[-2:]), key=lambda cells: sum(map(is_number, " ".join(cells).split()))),
        {cells[0] for cells in rows},
    )
    # A label or a pixel can pass for the name of 7.png, but unlike names they repeat.
    named = any(is_image_name(cell) or exists(cell) for cell in last if not is_number(cell))
    named = named or (exists(last[0]) and len(starts) == len(rows))
    return not named and sum(is_number(value) for cell in last for value in cell.split()) >= _FEWEST_PIXELS
