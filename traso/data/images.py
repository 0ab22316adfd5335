"""Labelled images as a model sees them, read only when needed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from traso.data.arrays import label_vector
from traso.data.dataset import NO_LABEL
from traso.data.pixels import Array, Pixels, Stack, as_array, as_float
from traso.errors import InputError
from traso.seeds import generator

_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Images:
    fetch: Callable[[Array], Array]  # rows of the source, as NCHW uint8 or float32
    index: Tensor  # each image's row in the source
    labels: Tensor  # NO_LABEL where there is none, and the model's own answer is to stand in
    keys: Tensor  # each source image's hash, which decides its part of a split
    targets: Tensor | None = None  # a class for each row of the source, if the data gives some

    @classmethod
    def of(cls, images: Tensor | Stack, labels: Tensor | Array | None = None) -> Images:
        """Wrap NCHW images, uint8 or in [0, 1], and their class indices."""
        if len(images.shape) != 4:
            raise InputError(f"Expected one or more images of shape (N, C, H, W), got {tuple(images.shape)}.")
        pixels = Pixels(as_array(images) if torch.is_tensor(images) else images)
        own = np.full(len(pixels), NO_LABEL) if labels is None else label_vector(as_array(labels), len(pixels))
        if labels is not None and (own.dtype.kind not in "biu" or own.min() < 0):
            raise InputError(f"Expected class indices, whole numbers from 0; got {own.dtype} labels such as {own[0]}.")
        keys = torch.from_numpy(pixels.keys())
        return cls(pixels.__getitem__, torch.arange(len(pixels)), torch.from_numpy(own.astype(np.int64)), keys)

    @property
    def are_labelled(self) -> bool:
        return bool((self.labels != NO_LABEL).all())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image."""
        return self.fetch(self.index[:1].numpy()).shape[1:]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Tensor | slice) -> Images:
        return replace(self, index=self.index[which], labels=self.labels[which], keys=self.keys[which])

    def read(self, device: torch.device | str = "cpu") -> Tensor:
        """Float32 NCHW pixels in [0, 1]."""
        return as_float(torch.from_numpy(self.fetch(self.index.numpy())).to(device)).contiguous()

    def blocks(self, size: int) -> Iterator[Images]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def sample(self, count: int | None, seed: int) -> Images:
        """A seeded sample in the source's order. A smaller one lies within a larger one."""
        if count is None or count >= len(self):
            return self
        return self[torch.randperm(len(self), generator=generator(seed, "sample"))[:count].sort().values]

    def at_rows(self, rows: Tensor) -> Images:
        """Those of the given source rows that are among these images."""
        return self[torch.isin(self.index, rows)]

    def joined(self, other: Images) -> Images:
        """These images and then the others, as one new source."""
        parts, sample = (self, other), [own.fetch(own.index[:1].numpy()) for own in (self, other)]
        dtype = sample[0].dtype if sample[0].dtype == sample[1].dtype else np.dtype(np.float32)

        def fetch(rows: Array) -> Array:
            pixels, later = np.empty((len(rows), *sample[0].shape[1:]), dtype), rows >= len(self)
            for part, chosen, start in zip(parts, (~later, later), (0, len(self)), strict=True):
                if chosen.any():
                    own = part.fetch(part.index.numpy()[rows[chosen] - start])
                    pixels[chosen] = own if own.dtype == dtype else as_float(torch.from_numpy(own)).numpy()
            return pixels

        labels, keys = torch.cat([self.labels, other.labels]), torch.cat([self.keys, other.keys])
        return Images(fetch, torch.arange(len(keys)), labels, keys)

    @property
    def fit_in_memory(self) -> bool:
        return self.fetch(self.index[:1].numpy()).nbytes * len(self) <= _CACHE_BYTES

    def cached(self) -> Images:
        """The same images, held in memory if they are small enough."""
        if not self.fit_in_memory:
            return self
        rows = np.sort(self.index.numpy())
        pixels = self.fetch(rows)
        return replace(self, fetch=lambda wanted: pixels[np.searchsorted(rows, wanted)])
