"""The C allocator's share of CPU speed. glibc hands a pass's memory back, and the next pass faults it in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's mallopt parameters, and their values: while a command works, and the highest that glibc comes to by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_WORKING = {_TRIM_THRESHOLD: 1 << 30, _MMAP_THRESHOLD: 64 << 20}
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}
# Just under the largest block that glibc learns from.
_BLOCK = 31 << 20
_RESERVED_BLOCKS = 32
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _LIBC:
    _LIBC.malloc.argtypes, _LIBC.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    _LIBC.free.argtypes, _LIBC.free.restype = [ctypes.c_void_p], None
_users: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Tell glibc to keep freed memory. Only for a process of traso's own: `mallopt` cannot be undone."""
    _users.append(None)
    # Older releases refuse the higher threshold, and are then left with the usual one.
    _set(_USUAL)
    _set(_WORKING)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _set(_USUAL)


def free_large_block() -> None:
    """Have glibc keep blocks of up to 31 MiB, as it does by itself in any program that has freed one so large."""
    if _LIBC:
        _LIBC.free(_LIBC.malloc(_BLOCK))


@contextmanager
def reserved_heap() -> Iterator[None]:
    """Have glibc reuse up to 1 GiB of freed memory, with no setting changed.

    It shrinks the heap only from the top, so a block that is held there keeps all below it. Pages take no memory
    until they are used, and go back when the block does.
    """
    if not _LIBC or _is_address_space_limited():
        yield
        return
    free_large_block()
    *below, top = sorted(_LIBC.malloc(_BLOCK) or 0 for _ in range(_RESERVED_BLOCKS))
    for block in below:
        _LIBC.free(block)
    try:
        yield
    finally:
        _LIBC.free(top)


def _is_address_space_limited() -> bool:
    # Windows has no such module.
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits)


def _set(values: dict[int, int]) -> None:
    if _LIBC:
        for parameter, size in values.items():
            _LIBC.mallopt(parameter, size)
