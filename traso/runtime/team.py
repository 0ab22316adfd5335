"""The processes that share one job."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from traso.errors import InputError

# A process waits for the slowest block of the others, and AutoAttack on a large model takes hours.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Team:
    """One process by default. In a larger team, every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather[T](self, own: T) -> list[T]:
        """Every process's value, in the order of their ranks."""
        values: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, own)
        return values

    def broadcast[T](self, own: T) -> T:
        """The main process's value."""
        values = [own]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def share[T, R](self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Each item is worked on by one process, and every process gets every result, in order."""
        for start in range(0, len(items), self.size):
            mine = items[start : start + self.size][self.rank : self.rank + 1]
            for results in self.gather([work(item) for item in mine]):
                yield from results

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Average the tensors over the processes, in place."""
        if self.size == 1:
            return
        for tensor in tensors:
            total = tensor.contiguous()
            distributed.all_reduce(total)
            tensor.copy_(total / self.size)


@contextmanager
def launched_team(device: torch.device) -> Iterator[Team]:
    """The processes that torchrun started, each on a GPU of its own if `device` is one."""
    launched = distributed.is_available() and distributed.is_torchelastic_launched()
    if device.type == "cuda":
        here, gpus = int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1, torch.cuda.device_count()
        if here > (gpus if device.index is None else 1):
            raise InputError(f"Each of {here} processes needs a GPU of its own. There are {gpus}; use `device` cuda.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if here > 1 else device.index or 0)
    if not launched:
        yield Team()
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield Team(distributed.get_rank(), distributed.get_world_size())
    distributed.destroy_process_group()
