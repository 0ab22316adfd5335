"""An epoch's batches, on the device."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from traso.data.images import Images
from traso.data.pixels import as_float
from traso.errors import InputError
from traso.runtime import Runtime
from traso.training.augmentation import auto_augment

_READERS = 8


class Batches:
    """Shuffled batches, which a team splits. An epoch goes through `images` once.

    About `extra_share` of each batch is drawn from `extra`. So many `views` of it by AutoAugment follow its pixels.
    """

    def __init__(
        self,
        images: Images,
        size: int,
        runtime: Runtime,
        extra: Images | None = None,
        extra_share: float = 0.0,
        views: int = 0,
    ) -> None:
        self._device, self._team, self._views = runtime.device, runtime.team, views
        self._own = min(len(images), size if extra is None else min(size - 1, max(1, round(size * (1 - extra_share)))))
        self._extra = 0 if extra is None else max(1, min(size - self._own, round(self._own / (1 / extra_share - 1))))
        self.size, self._count = self._own + self._extra, len(images)
        if self.size < 2 * self._team.size:
            raise InputError(f"A batch of {self.size} is too small for {self._team.size} processes: each needs two.")
        self.own_size = len(range(self._team.rank, self.size, self._team.size))
        self._images = images if extra is None else images.joined(extra)
        self._labels, self._resident = self._images.labels.to(self._device), None
        if views:
            # AutoAugment would make a GPU wait, so it runs on the CPU while the GPU takes the step before.
            self._images = self._images.cached()
        elif self._images.fit_in_memory:
            self._resident = self._fetch(self._images.index).to(self._device)

    def __len__(self) -> int:
        # A last batch of a few images would jolt the weights and BatchNorm. Each epoch leaves out other ones.
        return self._count // self._own

    def class_shares(self, classes: int) -> Tensor:
        """How much of the batches each class takes."""
        parts = zip(self._images.labels.tensor_split([self._count]), (self._own, self._extra), strict=True)
        return torch.stack([own.bincount(minlength=classes) * size / max(1, len(own)) for own, size in parts]).sum(0)

    def shuffled(self, random: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        order = self._draw(self._count, self._own, random)
        if self._extra:
            extra = self._count + self._draw(len(self._images) - self._count, self._extra, random)
            order = torch.cat([order, extra], 1)
        order = order[:, self._team.rank :: self._team.size]
        places, resident = order.to(self._device), self._resident
        pixels = self._read_ahead(order) if resident is None else (resident[rows] for rows in places)
        for batch, rows in zip(pixels, places, strict=True):
            yield as_float(batch).contiguous(), self._labels[rows]

    def _draw(self, count: int, size: int, random: torch.Generator) -> Tensor:
        """A row of places for each batch. None comes again before all have come."""
        rounds = [torch.randperm(count, generator=random) for _ in range(math.ceil(len(self) * size / count))]
        return torch.cat(rounds)[: len(self) * size].view(len(self), size)

    def _read_ahead(self, order: Tensor) -> Iterator[Tensor]:
        with ThreadPoolExecutor(_READERS) as pool:
            ahead: deque[Future[Tensor]] = deque()
            for step in range(len(order)):
                for rows in order[step + len(ahead) : step + _READERS]:
                    ahead.append(pool.submit(self._fetch, self._images.index[rows]))
                batch = ahead.popleft().result()
                if self._views:
                    batch = torch.cat([batch, *(auto_augment(batch) for _ in range(self._views))])
                # MPS would go on reading from the batch after it has been freed.
                yield batch.to(self._device, non_blocking=self._device.type == "cuda")

    def _fetch(self, index: Tensor) -> Tensor:
        return torch.from_numpy(self._images.fetch(index.numpy()))
