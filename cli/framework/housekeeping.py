"""Opening and tidying a store, for the commands that are no steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from traso.errors import InputError
from traso.store.tracking.tracker import Tracker
from traso.store.workspace.catalog import Store
from traso.store.workspace.scratch import Workspace


def tidy_store(store: Store) -> int:
    """Clear away what killed steps left, and count the running ones. It works on a full or read-only disk."""
    workspace = Workspace(store.root)
    return workspace.tidy(Tracker(store.root, workspace.draft).settle)


def existing_store(root: Path) -> Store:
    if not (store := Store(root)).root.is_dir():
        raise InputError(f"There is no store at {store.root}. Name one with --store.")
    return store


@contextmanager
def tracking(root: Path) -> Iterator[tuple[Store, Tracker, Workspace]]:
    """Tidy the store, and yield it with a tracker that has not connected yet."""
    tidy_store(store := existing_store(root))
    with Workspace(store.root) as workspace:
        yield store, Tracker(store.root, workspace.draft), workspace
