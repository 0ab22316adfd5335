"""Starting quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_own_process = False


def claim_process() -> None:
    """Note that this process ends with its command, so that nothing that it holds needs ever to be freed."""
    global _own_process
    _own_process = True


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which would look again and again through torch's and MLflow's lasting objects."""
    if not _own_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
