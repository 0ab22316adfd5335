"""An epoch's batches, on the device."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from traso.data.images import Images
from traso.data.pixels import as_float
from traso.errors import InputError
from traso.runtime import Runtime

_READERS = 8


class Batches:
    """Shuffled batches, which a team splits. Images that fit stay on the device, and others are read ahead."""

    def __init__(self, images: Images, size: int, runtime: Runtime) -> None:
        self._images, self._size = images, min(size, len(images))
        self._device, self._team = runtime.device, runtime.team
        if self._size < 2 * self._team.size:
            raise InputError(f"A batch of {self._size} is too small for {self._team.size} processes: each needs two.")
        self.own_size = len(range(self._team.rank, self._size, self._team.size))
        self._labels = images.labels.to(self._device)
        self._resident = self._fetch(images.index).to(self._device) if images.fit_in_memory else None

    def __len__(self) -> int:
        # A last batch of a few images would jolt the weights and BatchNorm. Each epoch leaves out other ones.
        return len(self._images) // self._size

    def shuffled(self, random: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self._images), generator=random)[: len(self) * self._size].view(len(self), -1)
        order = order[:, self._team.rank :: self._team.size]
        places, resident = order.to(self._device), self._resident
        pixels = self._read_ahead(order) if resident is None else (resident[rows] for rows in places)
        for batch, rows in zip(pixels, places, strict=True):
            yield as_float(batch).contiguous(), self._labels[rows]

    def _read_ahead(self, order: Tensor) -> Iterator[Tensor]:
        with ThreadPoolExecutor(_READERS) as pool:
            ahead: deque[Future[Tensor]] = deque()
            for step in range(len(order)):
                for rows in order[step + len(ahead) : step + _READERS]:
                    ahead.append(pool.submit(self._fetch, self._images.index[rows]))
                # MPS would go on reading from the batch after it has been freed.
                yield ahead.popleft().result().to(self._device, non_blocking=self._device.type == "cuda")

    def _fetch(self, index: Tensor) -> Tensor:
        return torch.from_numpy(self._images.fetch(index.numpy()))
