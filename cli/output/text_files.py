"""Text files that traso writes for people."""

import csv
import hashlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from traso.disk import check_writable
from traso.errors import InputError

# In the store: the SHA-256 of each file that `check_unedited` lets a later run replace.
_WRITTEN = "written.txt"


def check_unedited(path: Path, store: Path, what: str) -> None:
    """Refuse to replace a file that was edited after it was written, since people add their own notes to one."""
    check_writable(path)
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    written = (store / _WRITTEN).read_bytes().split() if (store / _WRITTEN).exists() else []
    if not path.is_file() or _digest(path) not in written:
        raise InputError(
            f"{path} has been edited, or is no {what} written from this store, so it is left alone. "
            "Use another name, or remove it."
        )


def note_written(path: Path, store: Path) -> None:
    with (store / _WRITTEN).open("ab") as written:
        written.write(_digest(path) + b"\n")


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue()


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _inert(cell: str) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
