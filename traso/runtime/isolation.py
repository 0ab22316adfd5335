"""Keeps a step and the program that calls it from affecting each other."""

import multiprocessing
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from traso.runtime.allocator import free_large_block, reserved_heap
from traso.seeds import fork_rng
from traso.torch_internals.settings import true_float32, without_default_device

_AUTOCAST_DEFAULTS = {"cpu": torch.bfloat16, "cuda": torch.float16, "mps": torch.float16}


@contextmanager
def isolated() -> Iterator[None]:
    """Run a step of the Python API on torch's defaults, and leave the caller's settings and streams as they were."""
    with torch_defaults(), fork_rng(), reserved_heap(), _keeping_start_method():
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Set aside the caller's grad mode, autocast, float32 precision, and default dtype and device.

    Enough for a short call that draws nothing. It suits a server, where putting the random streams back would
    make other threads draw the same numbers again.
    """
    free_large_block()
    with without_default_device(), _process_defaults(), _without_autocast():  # noqa: SIM117
        with torch.inference_mode(False), torch.enable_grad():
            yield


@contextmanager
def _keeping_start_method() -> Iterator[None]:
    """Put back how processes start. Once scikit-learn's joblib settles it, `set_start_method` would fail."""
    before = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(before, force=True)


class _ProcessDefaults:
    """The settings that all threads share. The first call to come sets them, and the last to go puts them back."""

    def __init__(self) -> None:
        self._lock, self._calls, self._undo = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._calls:
                self._set()
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._undo.close()

    def _set(self) -> None:
        if (default := torch.empty(0)).is_cuda:
            self._undo.callback(torch.set_default_tensor_type, default.type())
            torch.set_default_tensor_type(torch.FloatTensor)
        elif default.dtype != torch.float32:
            self._undo.callback(torch.set_default_dtype, default.dtype)
            torch.set_default_dtype(torch.float32)
        # It raises at a gradient that is not finite, which attacks go around.
        self._undo.enter_context(torch.autograd.set_detect_anomaly(False))
        self._undo.enter_context(true_float32(torch.device("cpu")))


_process_defaults = _ProcessDefaults()


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as undo:
        for kind, dtype in _AUTOCAST_DEFAULTS.items():
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            undo.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_enabled(kind, False)
            torch.set_autocast_dtype(kind, dtype)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(True)
        # Cast weights are cached until the outermost autocast ends, so in the caller's, training would see stale ones.
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting():
            undo.callback(torch.autocast_increment_nesting)
        yield
