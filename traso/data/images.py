"""Labelled images as a model sees them, read only when needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from traso.data.pixels import Array, as_float, checked_pixels, pixel_keys
from traso.errors import InputError
from traso.seeds import generator

_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Images:
    fetch: Callable[[Array], Array]  # rows of the source, as NCHW uint8 or float32
    index: Tensor  # each image's row in the source
    labels: Tensor
    keys: Tensor  # each source image's hash, which decides its part of a split

    @classmethod
    def of(cls, images: Tensor | Array, labels: Tensor | Array) -> "Images":
        """Wrap NCHW images, uint8 or in [0, 1], and their class indices."""
        pixels = checked_pixels(torch.as_tensor(images).numpy(force=True))
        labels = torch.as_tensor(labels).cpu()
        if labels.shape != pixels.shape[:1] or labels.is_floating_point() or labels.min() < 0:
            raise InputError(
                f"Expected {len(pixels)} class indices, got {labels.dtype} of shape {tuple(labels.shape)}."
            )
        keys = torch.from_numpy(pixel_keys(pixels))
        return cls(pixels.__getitem__, torch.arange(len(pixels)), labels.long(), keys)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Tensor | slice) -> "Images":
        return replace(self, index=self.index[which], labels=self.labels[which], keys=self.keys[which])

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        """Float32 NCHW pixels in [0, 1]."""
        return as_float(torch.from_numpy(self.fetch(self.index.numpy())).to(device)).contiguous()

    def blocks(self, size: int) -> Iterator["Images"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample(self, count: int | None, seed: int) -> "Images":
        """A seeded sample in the source's order. A smaller one lies within a larger one."""
        if count is None or count >= len(self):
            return self
        return self[torch.randperm(len(self), generator=generator(seed, "sample"))[:count].sort().values]

    def at_rows(self, rows: Tensor) -> "Images":
        """Those of the given source rows that are among these images."""
        return self[torch.isin(self.index, rows)]

    @property
    def fit_in_memory(self) -> bool:
        return self.fetch(self.index[:1].numpy()).nbytes * len(self) <= _CACHE_BYTES

    def cached(self) -> "Images":
        """The same images, held in memory if they are small enough."""
        if not self.fit_in_memory:
            return self
        rows = np.sort(self.index.numpy())
        pixels = self.fetch(rows)
        return replace(self, fetch=lambda wanted: pixels[np.searchsorted(rows, wanted)])
