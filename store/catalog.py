"""The store: a folder of artifacts, each named by its kind and digest."""

import logging
import os
import re
import shutil
import uuid
from pathlib import Path

import h5py

from traso.errors import InputError
from traso.store.artifact import KINDS, Artifact, name_of

log = logging.getLogger(__name__)


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The store {root} is a file. Give --store a folder.")
        self._folder = self.root / "artifacts"
        # Names, in the order they were made or made again. File times would not survive a copy of the store.
        self._history = self.root / "history.txt"

    def path_of(self, kind: str, digest: str) -> Path:
        return self._folder / f"{name_of(kind, digest)}.h5"

    def add(self, draft: Path, kind: str, digest: str) -> Artifact:
        """Move a finished file in. One that is there already is kept, unless it has been damaged."""
        path = self.path_of(kind, digest)
        self._folder.mkdir(parents=True, exist_ok=True)
        artifact = _whole(path) if path.exists() else None
        if artifact is None:
            draft.replace(path)
        draft.unlink(missing_ok=True)
        with self._history.open("a", encoding="utf-8") as history:
            history.write(f"{path.stem}\n")
        return artifact or Artifact.open(path)

    def adopt(self, artifact: Artifact, draft: Path) -> None:
        """Keep a copy of an input from elsewhere, so that lineage finds it later. It does not become the newest."""
        if not (path := self.path_of(artifact.kind, artifact.digest)).exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(artifact.path, draft).replace(path)

    def newest_first(self, kind: str | None = None) -> list[Artifact]:
        names = self._history.read_text(encoding="utf-8", errors="replace").split() if self._history.exists() else []
        order = {name: position for position, name in enumerate(names)}
        found = []
        for path in self._folder.glob(f"{kind or '*'}-*.h5"):
            try:
                found.append(Artifact.open(path))
            except InputError as error:
                log.warning("%s", error)
        return sorted(found, key=lambda a: (order.get(a.name, -1), str(a.provenance.get("created"))), reverse=True)

    def find(self, reference: str) -> Artifact | None:
        """The artifact that a path, a name or the start of a digest means. None if it can be none of these."""
        path = Path(reference).expanduser()
        if path.suffix in (".h5", ".hdf5") or (os.path.isfile(path) and h5py.is_hdf5(path)):  # noqa: PTH113
            path = path if path.exists() or path.name != reference else self._folder / path
            if not path.is_file():
                raise InputError(f"The artifact {reference} does not exist. See `traso list`.")
            return Artifact.open(path)
        named = re.fullmatch(f"(?:({'|'.join(KINDS)})-)?([0-9a-f]{{6,64}})", reference)
        if named is None or path.exists():
            return None
        matches = list(self._folder.glob(f"{named[1] or '*'}-{named[2][:16]}*.h5"))
        if len(matches) != 1:
            raise InputError(f"{len(matches)} artifacts in {self.root} match {reference!r}. See `traso list`.")
        return Artifact.open(matches[0])

    def ancestor(self, child: Artifact, kind: str) -> Artifact | None:
        """The input of that kind, from the store or from beside the child, where the child's own store has it."""
        if kind not in child.inputs:
            return None
        digest = child.inputs[kind][0]
        for path in (self.path_of(kind, digest), child.path.with_name(f"{name_of(kind, digest)}.h5")):
            if path.is_file() and (found := Artifact.open(path)).digest == digest:
                return found
        return None


def check_destination(path: Path, kind: str) -> None:
    """Refuse, before the work starts, a place where a copy cannot go or would replace something else."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out the name of a file.")
    if path.exists() and getattr(_whole(path), "kind", None) != kind:
        raise InputError(f"{path} exists and is no {kind} artifact, so it is left alone. Use another name.")
    path.parent.mkdir(parents=True, exist_ok=True)


def copy_out(artifact: Artifact, path: Path) -> Artifact:
    check_destination(path, artifact.kind)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        shutil.copyfile(artifact.path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return Artifact.open(path)


def _whole(path: Path) -> Artifact | None:
    try:
        artifact = Artifact.open(path)
        return artifact if artifact.arrays else None
    except InputError:
        return None
