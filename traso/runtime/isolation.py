"""Keeps a step and the program that calls it from affecting each other."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from traso.runtime.allocator import keeping_freed_memory


@contextmanager
def isolated() -> Iterator[None]:
    """Run a step of the Python API. The caller may be in inference mode, where no gradient can be taken."""
    with keeping_freed_memory(), torch.inference_mode(False):
        yield
