"""For the commands that work on a store and are no steps."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from traso.errors import InputError
from traso.store.catalog import Store
from traso.store.tracking import Tracker
from traso.store.workspace import Workspace


def tidy_store(store: Store) -> None:
    """A store that cannot be written to can still be looked at."""
    if any(store.root.glob("work/*")):
        with suppress(InputError, OSError), keeping_house(store.root):
            pass


@contextmanager
def keeping_house(root: Path) -> Iterator[tuple[Store, Tracker, int]]:
    """The store, tidied; a tracker that has not connected yet; and the number of steps that are running."""
    store = Store(root)
    if not store.root.is_dir():
        raise InputError(f"There is no store at {store.root}. Name one with --store.")
    with Workspace(store.root) as workspace:
        tracker = Tracker(store.root, workspace.draft)
        yield store, tracker, workspace.tidy(tracker.settle)
