"""The store: a folder of artifacts, each named by its kind and digest."""

import logging
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import h5py

from traso.disk import home_path
from traso.errors import InputError
from traso.store.hdf5.artifact import Artifact, name_of
from traso.store.hdf5.registry import KINDS
from traso.store.workspace.endings import endings

log = logging.getLogger(__name__)
_ARTIFACTS = "artifacts"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = home_path(root).absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"The store {root} is a file. Give --store a folder.")
        self._folder = self.root / _ARTIFACTS
        # Names, in the order they were made or made again. File times would not survive a copy of the store.
        self._history = self.root / "history.txt"
        self.unreadable: set[Path] = set()  # those that a listing passed over

    def path_of(self, kind: str, digest: str) -> Path:
        return self._folder / f"{name_of(kind, digest)}.h5"

    def add(self, draft: Path, kind: str, digest: str) -> Artifact:
        """Move a finished file in. One that is there already is kept, unless it has been damaged."""
        path = self.path_of(kind, digest)
        self._folder.mkdir(parents=True, exist_ok=True)
        artifact = None
        with suppress(InputError):
            artifact = Artifact.open(path).verify()
        if artifact is None:
            draft.replace(path)
        draft.unlink(missing_ok=True)
        self.touch(kind, digest)
        with self._history.open("a", encoding="utf-8") as history:
            history.write(f"{path.stem}\n")
        return artifact or Artifact.open(path)

    def touch(self, kind: str, digest: str) -> None:
        """Reset an artifact's age, which `prune` goes by."""
        with suppress(OSError):
            os.utime(self.path_of(kind, digest))

    def paths(self, kind: str | None = None) -> list[Path]:
        return list(self._folder.glob(f"{kind or '*'}-*.h5"))

    def holds(self, artifact: Artifact) -> bool:
        return self.path_of(artifact.kind, artifact.digest).exists()

    def is_at_work(self, step: str) -> bool:
        """Whether a step is still running. Tidy the store first."""
        return (self.root / "work" / f"{step}.lock").exists()

    def adopt(self, artifact: Artifact, draft: Path) -> None:
        """Keep a copy of an input from elsewhere, so that lineage finds it later. It does not become the newest."""
        if not self.holds(artifact):
            artifact.verify()
            self._folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(artifact.path, draft).replace(self.path_of(artifact.kind, artifact.digest))

    def newest_first(self, kind: str | None = None) -> list[Artifact]:
        """List the artifacts that open. Where a missing one could change a result, call `check_all_read` next."""
        order, found = self._order(), []
        for path in self.paths(kind):
            try:
                found.append(Artifact.open(path))
            except InputError as error:
                log.warning("%s", error)
                self.unreadable.add(path)
        return sorted(found, key=lambda a: (order.get(a.name, -1), str(a.provenance.get("created"))), reverse=True)

    def check_all_read(self, stake: str, *, after: Artifact | None = None) -> None:
        """Refuse if a listing passed over a file, or over one that is newer than `after` and of its kind."""
        paths, order = self.unreadable, self._order()
        if after:
            newer = (path for path in paths if order.get(path.stem, -1) >= order.get(after.name, -1))
            paths = {path for path in newer if path.name.startswith(f"{after.kind}-")}
        if paths:
            raise InputError(f"{min(paths)} does not open, and {stake}. Move it away, and try again.")

    def of_experiment(self, experiment: str, kind: str | None = None) -> list[Artifact]:
        """List the artifacts that an experiment's steps made, or made again, the newest first."""
        made = {name for _, ending in endings(self.root) if ending.experiment == experiment for name in ending.outputs}
        return [a for a in self.newest_first(kind) if a.provenance.get("experiment") == experiment or a.name in made]

    def find(self, reference: str) -> Artifact | None:
        """Open the artifact that a path, a name or the start of a digest means. None if it can be none of these."""
        path = home_path(reference)
        if is_artifact_file(path):
            in_store = path.name == reference and not path.exists() and (self._folder / path).exists()
            return Artifact.open(self._folder / path if in_store else path)
        named = re.fullmatch(f"(?:({'|'.join(KINDS)})-)?([0-9a-f]{{6,64}})", reference)
        if named is None or path.exists():
            return None
        matches = list(self._folder.glob(f"{named[1] or '*'}-{named[2][:16]}*.h5"))
        if len(matches) != 1:
            raise InputError(f"{len(matches)} artifacts in {self.root} match {reference!r}. See `traso list`.")
        return Artifact.open(matches[0])

    def get(self, reference: str) -> Artifact:
        if (found := self.find(reference)) is None:
            raise InputError(f"{reference} is no traso artifact. See `traso list`.")
        return found

    def ancestor(self, child: Artifact, kind: str, number: int = 0) -> Artifact | None:
        """Find an input of that kind, in the store or beside the child, where the child's own store has it."""
        if kind not in child.inputs:
            return None
        digest = child.inputs[kind][number]
        for path in (self.path_of(kind, digest), child.path.with_name(f"{name_of(kind, digest)}.h5")):
            if path.is_file() and ((found := Artifact.open(path)).digest, found.kind) == (digest, kind):
                return found
        return None

    def lineage(self, artifacts: Sequence[Artifact]) -> list[Artifact]:
        """List these and all that can be found of what they were made from, each after its inputs."""
        found, ordered = {artifact.digest: artifact for artifact in artifacts}, dict[str, Artifact]()
        stack = [(artifact, False) for artifact in reversed(found.values())]
        entered = set()
        while stack:
            artifact, inputs_done = stack.pop()
            if inputs_done:
                ordered[artifact.digest] = artifact
            elif artifact.digest not in entered:
                entered.add(artifact.digest)
                stack.append((artifact, True))
                for kind, digests in artifact.inputs.items():
                    for number, digest in enumerate(digests):
                        if parent := found.get(digest) or self.ancestor(artifact, kind, number):
                            stack.append((found.setdefault(digest, parent), False))
        return list(ordered.values())

    def _order(self) -> dict[str, int]:
        names = self._history.read_text(encoding="utf-8", errors="replace").split() if self._history.exists() else []
        return {name: position for position, name in enumerate(names)}


def is_artifact_file(path: Path) -> bool:
    """Whether the path is meant as an artifact, by its name or its contents."""
    return path.suffix in (".h5", ".hdf5") or (path.is_file() and h5py.is_hdf5(path))


def note_use(artifact: Artifact) -> None:
    """Reset an artifact's age in the store in which it lies, if any, so that `prune` keeps it."""
    if (folder := artifact.path.resolve().parent).name == _ARTIFACTS:
        Store(folder.parent).touch(artifact.kind, artifact.digest)


def check_destination(path: Path, kind: str) -> None:
    """Refuse, before the work starts, a place where a copy cannot go or would replace something else."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out the name of a file.")
    with suppress(InputError):
        if not path.exists() or Artifact.open(path).kind == kind:
            return
    raise InputError(f"{path} exists and is no {kind} artifact, so it is left alone. Use another name.")
