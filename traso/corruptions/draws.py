"""Random numbers that follow from each image's key, so that no batch, order or device changes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from traso.seeds import generator


@dataclass(frozen=True)
class Draws:
    """One stream for each image of a batch. Every result has the images as its first axis."""

    streams: list[torch.Generator]
    device: torch.device

    @classmethod
    def of(cls, keys: Tensor, device: torch.device, *purpose: object) -> Draws:
        return cls([generator(*purpose, key) for key in keys.tolist()], device)

    def uniform(self, *shape: int, low: float = 0, high: float = 1) -> Tensor:
        draws = torch.stack([torch.rand(shape, generator=stream) for stream in self.streams]).to(self.device)
        return draws if (low, high) == (0, 1) else draws.mul_(high - low).add_(low)

    def normal(self, *shape: int) -> Tensor:
        return torch.stack([torch.randn(shape, generator=stream) for stream in self.streams]).to(self.device)
