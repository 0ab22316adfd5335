"""A network together with all that is known about its inputs and outputs."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from traso.budget import Budget
from traso.data.dataset import Shape
from traso.errors import InputError


@dataclass(frozen=True)
class ModelCard:
    architecture: str  # a built-in name, "torchvision:NAME", "timm:NAME" or "FILE.py:FACTORY"
    arguments: dict[str, int] = field(default_factory=dict)  # for the factory
    source: str | None = None  # the SHA-256 of FILE.py
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    input_size: Shape | None = None  # None: images are taken as they come
    resize: int | None = None
    interpolation: str = "bilinear"
    squash: bool = False  # resize both sides to `resize`, whatever the image's proportions
    classes: tuple[str, ...] = ()
    budget: Budget | None = None  # what it was trained for
    head: str | None = None  # the layer that was replaced, so as to have an output for each of `classes`

    def __post_init__(self) -> None:
        counts = {len(self.mean), len(self.std), self.input_size[0] if self.input_size else 1} - {1}
        if len(counts) > 1 or min(self.std) <= 0:
            raise InputError("--mean and --std each need one value, or one for each channel, and --std above 0.")
        if max(self.mean) > 1 or max(self.std) > 4:
            raise InputError("--mean and --std apply to pixels in [0, 1]. Divide them by 255, as in 125.3/255.")

    def told(self, **facts: Any) -> "ModelCard":
        """With what the user says in place of what was known. A new input size keeps the margin of the crop."""
        if self.resize and self.input_size and "input_size" in facts:
            facts["resize"] = self.resize * min(facts["input_size"][1:]) // min(self.input_size[1:])
        return replace(self, **facts)


class Classifier(nn.Module):
    """Takes raw pixels in [0, 1], and normalises them for the network."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.network, self.card = network, card
        self.register_buffer("mean", torch.tensor(card.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(-1, 1, 1), persistent=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std)
