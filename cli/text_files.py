"""Text files that traso writes for people."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from traso.disk import check_writable
from traso.errors import InputError


def check_replaceable(path: Path, start: str, what: str) -> None:
    """A file of the user's, such as their labels, must not be lost to a slip of the name."""
    check_writable(path)
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start.encode())) in (b"", start.encode()):
                return
    raise InputError(f"{path} exists and is no {what} of traso's, so it is left alone. Use another name.")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def _inert(cell: str) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
