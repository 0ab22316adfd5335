"""Windows' rules for files, on Linux."""

import errno
import os
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

_NOT_IN_A_NAME = re.compile(r'[<>:"\\|?*\x00-\x1f]|[ .]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)


def open_files():
    """Those that this process has open or mapped."""
    found = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            found.add(str(link.readlink()))
    return found


@contextmanager
def windows_rules(folder):
    """Refuse what Windows would, under `folder`. Yields the refusals, since a caller may swallow the error."""
    refused = []

    def refuse(path, why):
        refused.append(f"{why}: {path}")
        raise PermissionError(errno.EACCES, why, path)

    def check_closed(path, dir_fd=None):
        path = str(Path("" if dir_fd is None else f"/proc/self/fd/{dir_fd}", os.fsdecode(path)).resolve())
        if path.startswith(str(folder)) and any(each == path or each.startswith(f"{path}/") for each in open_files()):
            refuse(path, "The file is in use")

    def moving(real, may_replace):
        def move(source, target):
            check_closed(source)
            check_closed(target)
            if Path(target).is_dir() or (Path(target).exists() and not may_replace):
                refuse(target, "The target exists")
            real(source, target)

        return move

    def unlink(path, *, dir_fd=None, real=os.unlink):
        check_closed(path, dir_fd)
        real(path, dir_fd=dir_fd)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", moving(os.replace, may_replace=True))
        patch.setattr(os, "rename", moving(os.rename, may_replace=False))
        # rmtree removes each file with these, and a folder can go only once it is empty.
        patch.setattr(os, "unlink", unlink)
        patch.setattr(os, "remove", unlink)
        yield refused
    refused += [f"Not a name: {path}" for path in folder.rglob("*") if _NOT_IN_A_NAME.search(path.name)]
