"""What a store can do without."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from traso.errors import InputError
from traso.store.artifact import Artifact
from traso.store.catalog import Store


@dataclass(frozen=True)
class Plan:
    unneeded: list[Artifact]  # each before those that it was made from
    unfinished: list[Path]
    spared: list[Artifact]  # old, and kept all the same


def plan_pruning(store: Store, before: float, keep: Callable[[Artifact], bool]) -> Plan:
    """All that was last made or used before that time, unless it is to be kept or something that stays needs it."""
    artifacts = {artifact.digest: artifact for artifact in store.newest_first()}
    if unread := set(store.paths()) - {artifact.path for artifact in artifacts.values()}:
        raise InputError(f"Cannot tell what {min(unread)} needs, since it does not open. Move it away, and try again.")
    old = [artifact for artifact in artifacts.values() if artifact.path.stat().st_mtime < before]
    needed = (artifacts.keys() - {artifact.digest for artifact in old}) | {a.digest for a in old if keep(a)}
    # A training run's searches belong with its model.
    steps = {artifacts[digest].step for digest in needed if artifacts[digest].kind == "model"}
    needed |= {artifact.digest for artifact in old if artifact.kind == "strategy" and artifact.step in steps}
    needed |= {ancestor.digest for ancestor in store.lineage([artifacts[digest] for digest in needed])}
    unneeded = [artifact for artifact in reversed(store.lineage(old)) if artifact.digest not in needed]
    unfinished = [path for path in sorted(store.root.glob("partial/*")) if path.lstat().st_mtime < before]
    return Plan(unneeded, unfinished, [artifact for artifact in old if artifact.digest in needed])


def size_of(path: Path) -> int:
    return sum(each.lstat().st_size for each in (path.rglob("*") if path.is_dir() else [path]))
