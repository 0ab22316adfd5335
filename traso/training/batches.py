"""An epoch's batches on the device, their random shifts and flips, and whether the data allows flips."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.data.images import Images
from traso.data.pixels import as_float
from traso.errors import InputError
from traso.runtime import Runtime

_READERS = 8
# The sample that is mirrored: its most images and pixel values, and the side to which it is shrunk.
_MOST_IMAGES, _MOST_VALUES, _SIDE = 1000, 1 << 25, 16
# Standard errors in McNemar's test. Chance goes so far in three data sets of 100,000.
_CLEARLY = 4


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


def augment(images: Tensor, generator: torch.Generator, *, flips: bool) -> Tensor:
    """Pad with an eighth of the shorter side, which is four pixels of 32, and crop back at random."""
    count, _, height, width = images.shape
    pad, device = min(height, width) // 8, images.device
    top, left = torch.randint(2 * pad + 1, (2, count, 1), generator=generator, device=generator.device).to(device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if flips:
        mirrored = torch.rand(count, 1, generator=generator, device=generator.device).to(device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, (pad, pad, pad, pad))
    return padded.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


def mirroring_keeps_classes(images: Images) -> bool:
    """Whether a mirrored image is about as often nearest to another of its class. A digit or an arrow is not."""
    sample = images.sample(min(_MOST_IMAGES, _MOST_VALUES // math.prod(images.shape)), seed=0)
    height, width = (min(side, _SIDE) for side in images.shape[1:])
    small = torch.cat([F.adaptive_avg_pool2d(block.read(), (height, width)) for block in sample.blocks(64)])
    # An image is not compared with itself or its copies, which only the unmirrored one would match.
    same = sample.keys[:, None] == sample.keys

    def hits(queries: Tensor) -> Tensor:
        distances = torch.cdist(queries.flatten(1), small.flatten(1)).masked_fill(same, torch.inf)
        return sample.labels[distances.argmin(1)] == sample.labels

    plain, mirrored = hits(small), hits(small.flip(3))
    lost, gained = int((plain & ~mirrored).sum()), int((mirrored & ~plain).sum())
    return lost - gained <= _CLEARLY * math.sqrt(lost + gained)
