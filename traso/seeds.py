"""Random streams that depend on a seed and a purpose, and leave the caller's own streams alone."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed the global generators, for code that takes no other, and put them back afterwards."""
    seed = derive_seed(*parts)
    with fork_rng():
        torch.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        yield


@contextmanager
def fork_rng() -> Iterator[None]:
    """Put the global generators back afterwards: Python's, NumPy's, and torch's on each device. No GPU is started."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        for gpus in (torch.cuda, torch.xpu):
            if gpus.is_initialized():
                stack.callback(gpus.set_rng_state_all, gpus.get_rng_state_all())
            else:
                stack.callback(_restore_queued_seeds, gpus, vars(gpus._lazy_seed_tracker).copy())
        yield


def _restore_queued_seeds(gpus: Any, queued: dict[str, Any]) -> None:
    """Put back the seed that torch only notes until a GPU starts, and that any `torch.manual_seed` replaces."""
    vars(gpus._lazy_seed_tracker).update(queued)
    if gpus.is_initialized():
        for set_seed in [call[0] for call in gpus._lazy_seed_tracker.get_calls() if call] or [gpus.seed_all]:
            set_seed()


def random_streams() -> list[Any]:
    """The state of the global generators on the host, to compare."""
    numpy_state: Any = np.random.get_state()  # noqa: NPY002
    return [random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()]
