"""Finding and removing what a store can do without."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from traso.store.hdf5 import Artifact
from traso.store.kinds.examinations import examination_path
from traso.store.workspace.catalog import Store
from traso.store.workspace.endings import endings
from traso.store.workspace.scratch import remove


@dataclass(frozen=True)
class Plan:
    unneeded: list[Artifact]  # each before those that it was made from
    unfinished: list[Path]
    spared: list[Artifact]  # old, and kept all the same


def plan_pruning(store: Store, before: float, keep: Callable[[Artifact], bool]) -> Plan:
    """Find all that was last made or used before that time, unless it is to be kept or what stays needs it."""
    found = store.newest_first()
    store.check_all_read("may need what is old")
    artifacts = {artifact.digest: artifact for artifact in found}
    # A file that someone gave another name is theirs.
    old = [a for a in found if a.path.stem == a.name and a.path.stat().st_mtime < before]
    old_paths = {artifact.path for artifact in old}
    needed = {artifact.digest for artifact in found if artifact.path not in old_paths or keep(artifact)}
    staying = {(artifacts[digest].kind, artifacts[digest].step) for digest in needed}
    needed |= {artifact.digest for artifact in old if (artifact.spec.kept_with, artifact.step) in staying}
    needed |= {ancestor.digest for ancestor in store.lineage([artifacts[digest] for digest in needed])}
    unneeded = [artifact for artifact in reversed(store.lineage(old)) if artifact.digest not in needed]
    unfinished = [path for path in sorted(store.root.glob("partial/*")) if path.lstat().st_mtime < before]
    return Plan(unneeded, unfinished, [artifact for artifact in old if artifact.digest in needed])


def carry_out(plan: Plan, store: Store) -> None:
    """Remove what the plan lists, with the store's notes on it."""
    for artifact in plan.unneeded:
        remove(artifact.path)
        remove(examination_path(store.root, artifact.digest))
    left = {path.stem for path in store.paths()}
    for path in [*plan.unfinished, *(path for path, ending in endings(store.root) if left.isdisjoint(ending.outputs))]:
        remove(path)


def size_of(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path.rglob("*") if path.is_dir() else [path]))
