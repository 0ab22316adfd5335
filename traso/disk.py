"""Places on disk, and whether a result can be written there."""

import errno
import os
import shutil
from collections import Counter
from pathlib import Path

from rich.filesize import decimal

from traso.errors import InputError

# For what is too small to count: verdicts, file headers, MLflow's record.
_MARGIN = 4 << 20


class NoRoomError(OSError):
    """The disk has too little room, as found before anything was written."""


def check_space(*needs: tuple[Path, int]) -> None:
    """Check for room for so many bytes at each place, which need not exist yet. Needs on one disk add up."""
    by_disk: Counter[int] = Counter()
    for place, size in needs:
        folder = next(path for path in (place.absolute(), *place.absolute().parents) if path.is_dir())
        by_disk[disk := folder.stat().st_dev] += size
        if (free := shutil.disk_usage(folder).free) < (needed := by_disk[disk] + _MARGIN):
            raise NoRoomError(errno.ENOSPC, f"this needs about {decimal(needed)}, and {folder} has {decimal(free)}")


def check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {path}: {folder} is no folder that you can write to. Use another place.")


def home_path(path: str | Path) -> Path:
    """Expand ~ in a path. pathlib's own call raises for a name such as ~$labels.csv."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
