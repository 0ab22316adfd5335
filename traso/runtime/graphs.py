"""CUDA graphs. A GPU runs a small batch's kernels much faster than Python can launch them one by one."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from traso.seeds import random_streams

log = logging.getLogger(__name__)
# Set while a function runs that is to be recorded whole, since graphs do not nest.
is_recording = ContextVar("is_recording", default=False)


class Recorder:
    """Turns functions of one model into graphs, which share their memory and so must take turns."""

    def __init__(self, device: torch.device, model: nn.Module, *, wanted: bool) -> None:
        self.usable, self._model = wanted and device.type == "cuda", model
        if self.usable:
            self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    @contextmanager
    def rehearsing(self, *, watch: bool) -> Iterator[None]:
        """A real call. With `watch`, it shows whether a replay, which runs no Python, would do the same."""
        main, mode = torch.cuda.current_stream(self._stream.device), torch.cuda.get_sync_debug_mode()
        # The tensors are held, so that a new one cannot take the address of an old one.
        held = [tensor.data for tensor in _tensors(self._model)]
        before = _python_state(self._model, held)
        self._stream.wait_stream(main)
        with _flagged(), torch.cuda.stream(self._stream), warnings.catch_warnings(record=True, action="always") as said:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(self._stream)
        waited = any("called a synchronizing" in str(warning.message) for warning in said)
        if watch and (waited or before != _python_state(self._model, _tensors(self._model))):
            log.info("The model decides or draws something in Python at each pass, so it runs without CUDA graphs.")
            self.usable = False

    @contextmanager
    def recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # Collecting an old graph in the middle would void the recording.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with _flagged(), torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                yield
        finally:
            if collecting:
                gc.enable()


class Replayed[T]:
    """A function of tensors whose shapes never change. Its result holds until the recorder's next call."""

    def __init__(
        self,
        recorder: Recorder,
        function: Callable[..., T],
        generator: torch.Generator | None = None,
        rehearsals: int = 2,
    ) -> None:
        self._recorder, self._function, self._generator, self._rehearsals = recorder, function, generator, rehearsals
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> T:
        if not self._recorder.usable:
            return self._function(*inputs)
        if self._rehearsals:
            self._rehearsals -= 1
            with self._recorder.rehearsing(watch=not self._rehearsals):
                return self._function(*inputs)
        if self._graph is None:
            self._graph, self._inputs = torch.cuda.CUDAGraph(), [tensor.detach().clone() for tensor in inputs]
            if self._generator is not None:
                self._graph.register_generator_state(self._generator)
            with self._recorder.recording(self._graph):
                self._result = self._function(*self._inputs)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor.detach())
        self._graph.replay()
        return self._result


@contextmanager
def _flagged() -> Iterator[None]:
    token = is_recording.set(True)
    try:
        yield
    finally:
        is_recording.reset(token)


def _tensors(model: nn.Module) -> list[Tensor]:
    loose = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    return [*model.parameters(), *model.buffers(), *loose]


def _python_state(model: nn.Module, tensors: list[Tensor]) -> list[Any]:
    """The host's random streams, the model's counters, and where its tensors lie."""
    numbers = [value for module in model.modules() for value in vars(module).values() if isinstance(value, int | float)]
    return [numbers, random_streams(), [tensor.data_ptr() for tensor in tensors]]
