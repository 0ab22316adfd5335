"""A running step's scratch folder, and the partial results that outlive a kill."""

import hashlib
import logging
import shutil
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
from traso.store.digest import to_json
from traso.store.snapshots import Snapshot

log = logging.getLogger(__name__)
_RUN_FILE = "run.txt"


class Workspace:
    """Locked for as long as its step lives, so that the next command can tell when the step was killed."""

    def __init__(self, store_root: Path) -> None:
        self._root = store_root
        self._folder = store_root / "work" / uuid.uuid4().hex
        self._lock = _lock_for(self._folder)

    def __enter__(self) -> "Workspace":
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        self._folder.mkdir()
        return self

    def __exit__(self, *error: object) -> None:
        _remove(self._folder, self._lock)

    def draft(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.part"

    def remember_run(self, run_id: str) -> None:
        (self._folder / _RUN_FILE).write_text(run_id, encoding="utf-8")

    def tidy(self, mark_killed: Callable[[str], None] | None) -> None:
        """Clear away what killed steps left. Without `mark_killed`, tracked ones wait for a command that has it."""
        for folder in self._folder.parent.iterdir():
            if folder == self._folder or not folder.is_dir():
                continue
            with suppress(Timeout, FileNotFoundError), (lock := _lock_for(folder)).acquire(blocking=False):
                if (folder / _RUN_FILE).exists():
                    if mark_killed is None:
                        continue
                    mark_killed((folder / _RUN_FILE).read_text(encoding="utf-8"))
                _remove(folder, lock)

    def snapshot(self, job: Any) -> Snapshot:
        return Snapshot(self._root / "partial" / f"{_hash(to_json(job))}.pt", self.draft())

    @contextmanager
    def journal(self, job: Any) -> Iterator[Journal]:
        """Keeps each finished piece of a job until all of it is done. `job` is all that decides its results."""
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


def _lock_for(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
