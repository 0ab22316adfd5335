"""Errors that a user can act on."""

import errno
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad usage or input. The message names the cause and the fix."""


class FailedError(RuntimeError):
    """A step had good input, and did not reach its aim. The message says what to try."""


def check_choice(name: str, choices: Collection[str], what: str) -> str:
    if name in choices:
        return name
    close = get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    listed = f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= 40 else ""
    raise InputError(f"Unknown {what} {name!r}. {hint}{listed}".strip())


def look_up[T](name: str, table: Mapping[str, T], what: str) -> T:
    return table[check_choice(name, table, what)]


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def blame_input(context: str, fix: str = "") -> Iterator[None]:
    """Report a failure of the user's own file or code, which can raise anything, as bad input."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        if is_out_of_memory(error) or is_disk_full(error):
            raise
        raise InputError(f"{context}: {first_line(error).rstrip('.')}. {fix}".strip()) from error


@contextmanager
def suppress_failure() -> Iterator[None]:
    """Ignore a failure of a user's model, tried in a way that it may not allow; but not running out of memory."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


@contextmanager
def silenced() -> Iterator[None]:
    """Keep a library's warnings and logs from the user, who could do nothing about them."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def is_disk_full(error: BaseException) -> bool:
    # HDF5, safetensors and SQLite say so only in their messages.
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    said = re.search("No space left on device|Disk quota exceeded|File too large|disk is full", str(error))
    return not isinstance(error, InputError) and (full or bool(said))


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU and MPS allocators raise a plain RuntimeError.
    text = str(error)
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text
