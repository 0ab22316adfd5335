"""The C allocator's share of CPU speed."""

import ctypes
import platform

# glibc's mallopt parameters.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse a pass's memory for the next, where it would hand it back and fault it in again.

    This lasts for the whole process, so the command line calls it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, size in ((_TRIM_THRESHOLD, 1 << 30), (_MMAP_THRESHOLD, 64 << 20)):
            ctypes.CDLL(None).mallopt(parameter, size)
