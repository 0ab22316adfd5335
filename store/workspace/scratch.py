"""A running step's scratch folder, and the partial results that outlive a kill."""

import hashlib
import logging
import math
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from traso.callbacks import Journal
from traso.errors import InputError, is_disk_full
from traso.store.hdf5.digest import to_json
from traso.store.tracking import mlflow_link
from traso.store.workspace.snapshots import Snapshot

log = logging.getLogger(__name__)
# Ends a step's run, given its experiment, the step and a status, and says whether it could.
Settle = Callable[[str, str, str], bool]
_OUTSIDE = "outside.txt"
_HEARTBEAT_SECONDS = 60


class Workspace:
    """A step's scratch folder, locked while the step lives, so that the next command can tell when it was killed.

    Until MLflow knows how the step ended, a file here is named for the status that its run should get.
    """

    def __init__(self, store_root: Path) -> None:
        self.id, self._root = _this_host() + uuid.uuid4().hex[:24], store_root
        self._folder = store_root / "work" / self.id
        self._lock, self._done = _lock_for(self._folder), threading.Event()

    def __enter__(self) -> Workspace:
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._folder.mkdir()
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(
                f"Cannot write to the store {self._root}: {error.strerror}. Give --store a folder of your own; "
                "a step can still take this one's files as inputs."
            ) from error
        threading.Thread(target=self._show_life, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        _clear(self._folder, self._lock)

    def draft(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.part"

    @contextmanager
    def publishing(self, path: Path) -> Iterator[Path]:
        """Yield a draft beside `path`, for a file or a folder, which takes its place once it is whole."""
        path = path.absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{self.id}.part")
        with (self._folder / _OUTSIDE).open("ab") as folders:
            folders.write(os.fsencode(path.parent) + b"\0")
        try:
            yield draft
            _put_in_place(draft, path)
        finally:
            # After a failure it may still be open, and is then cleared with the workspace.
            with suppress(OSError):
                remove(draft)

    def open_run(self, experiment: str, step: str, status: str) -> None:
        """Note that a run is about to be made. `status` is the one that it gets if this process is killed."""
        for earlier in list(self._folder.glob("*.run")):
            earlier.unlink()
        marker = self._folder / f"{status}.run"
        marker.write_text(f"{mlflow_link.destination()} {experiment} {step}", encoding="utf-8")

    def close_run(self, status: str, end: Callable[[str], bool]) -> None:
        for marker in list(self._folder.glob("*.run")):
            # A full disk has room for MLflow's last entry only once the drafts are gone.
            _remove_drafts(self._folder)
            marker = marker.replace(marker.with_stem(status))
            if end(status):
                marker.unlink()

    def tidy(self, settle: Settle | None) -> int:
        """Clear away what killed steps left, and count the live ones. Without `settle`, their runs wait."""
        alive = 0
        for name in {path.stem for path in self._folder.parent.glob("*") if re.fullmatch("[0-9a-f]{32}", path.stem)}:
            if (folder := self._folder.with_name(name)) == self._folder or folder.is_symlink():
                continue
            try:
                if _lives_elsewhere(folder):
                    raise Timeout(name)
                if _is_starting(folder):
                    continue
                with (lock := _lock_for(folder)).acquire(blocking=False):
                    if settle:
                        _settle_runs(folder, settle)
                    _clear(folder, lock)
            except Timeout:
                alive += 1
            except OSError:
                # Another user's, or another command is clearing it.
                continue
        return alive

    def snapshot(self, job: Any) -> Snapshot:
        return Snapshot(self._root / "partial" / f"{_hash(to_json(job))}.pt", self.draft())

    @contextmanager
    def journal(self, job: Any) -> Iterator[Journal]:
        """Keep each finished piece of a job until all of it is done. `job` is all that decides its results."""
        folder = self._root / "partial" / _hash(to_json(job))
        if folder.exists():
            log.info("Resuming: what an interrupted run of this command finished is kept.")

        def remember(name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
            path = folder / f"{_hash(name)}.safetensors"
            with suppress(FileNotFoundError, SafetensorError):
                return load(path.read_bytes())
            arrays, draft = compute(), self.draft()
            draft.write_bytes(save({key: value.contiguous() for key, value in arrays.items()}))
            # An identical job that runs beside this one may finish and remove the folder at any time.
            with suppress(FileNotFoundError):
                folder.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
            return arrays

        yield remember
        shutil.rmtree(folder, ignore_errors=True)

    def _show_life(self) -> None:
        while not self._done.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._lock.lock_file)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _settle_runs(folder: Path, settle: Settle) -> None:
    for marker in folder.glob("*.run"):
        run = re.fullmatch(r"(\w+) (\S+) (\w+)", marker.read_text(encoding="utf-8", errors="replace"))
        if not run or (run[1] == mlflow_link.destination() and settle(run[2], run[3], marker.stem)):
            marker.unlink()


def _put_in_place(draft: Path, path: Path) -> None:
    try:
        # Windows renames nothing onto a folder, not even an empty one.
        if draft.is_dir() and path.is_dir():
            path.rmdir()
        draft.replace(path)
    except PermissionError as error:
        raise InputError(
            f"Cannot replace {path}: {error.strerror}. Close any program that has it open, or use another name."
        ) from error


def _this_host() -> str:
    return _hash(socket.gethostname())[:8]


def _lives_elsewhere(folder: Path) -> bool:
    """Whether another machine's step is alive. On some shared disks a lock holds only on its own machine."""
    return not folder.name.startswith(_this_host()) and _age_of_lock(folder) < 10 * _HEARTBEAT_SECONDS


def _is_starting(folder: Path) -> bool:
    """Whether its step may be about to take the lock, and would then hold a file that has been removed."""
    return not folder.exists() and _age_of_lock(folder) < _HEARTBEAT_SECONDS


def _age_of_lock(folder: Path) -> float:
    with suppress(FileNotFoundError):
        return time.time() - folder.with_suffix(".lock").stat().st_mtime
    return math.inf


def _lock_for(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _remove_drafts(folder: Path) -> None:
    with suppress(OSError):
        for outside in (folder / _OUTSIDE).read_bytes().split(b"\0")[:-1]:
            remove(Path(os.fsdecode(outside), f".{folder.name}.part"))
    for path in list(folder.glob("*")):
        if path.suffix != ".run":
            with suppress(PermissionError):
                remove(path)


def _clear(folder: Path, lock: FileLock) -> None:
    _remove_drafts(folder)
    with suppress(OSError):
        folder.rmdir()
    # Windows removes no file that is open, here or in another command that is looking at it.
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
