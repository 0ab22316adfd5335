"""Starting quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_own_process = False


def claim_process() -> None:
    """This process ends with its command, so nothing that it holds needs ever to be freed."""
    global _own_process
    _own_process = True


@contextmanager
def importing() -> Iterator[None]:
    """torch and MLflow make a million lasting objects, which the collector would look through again and again."""
    if not _own_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
