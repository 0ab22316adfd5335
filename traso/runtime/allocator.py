"""The C allocator's share of CPU speed."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's mallopt parameters, and their values: while traso works, and the highest that glibc comes to by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_WORKING = {_TRIM_THRESHOLD: 1 << 30, _MMAP_THRESHOLD: 64 << 20}
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_users: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Have glibc reuse a pass's memory for the next, where it would hand it back and fault it in again."""
    _users.append(None)
    # Older releases refuse the higher threshold, and are then left with the usual one.
    _set(_USUAL)
    _set(_WORKING)
    try:
        yield
    finally:
        _users.pop()
        _set({} if _users else _USUAL)


def _set(values: dict[int, int]) -> None:
    for parameter, size in values.items() if _LIBC else ():
        _LIBC.mallopt(parameter, size)  # type: ignore[union-attr]
