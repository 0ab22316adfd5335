"""A network together with all that is known about its inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from traso.data.dataset import Shape
from traso.data.framing import INTERPOLATIONS, Framing
from traso.data.labels import CLASS_ORDERS
from traso.errors import InputError, check_choice
from traso.models.opaque import Opaque
from traso.models.outputs import Reading
from traso.threats import Threat

MAX_SIDE = 8192
_SEEN_KEYS = "traso_seen_keys"


@dataclass(frozen=True)
class ModelCard:
    architecture: str  # a built-in name, "FILE.py:FACTORY", or a library or form and a name, such as "timm:NAME"
    arguments: dict[str, int] = field(default_factory=dict)  # for the factory
    source: str | None = None  # the SHA-256 of FILE.py
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    input_size: Shape | None = None  # None: images are taken as they come
    resize: int | None = None
    interpolation: str = "bilinear"
    squash: bool = False  # resize both sides to `resize`, whatever the image's proportions
    classes: tuple[str, ...] = ()
    budget: Threat | None = None  # what it was trained for
    head: str | None = None  # the layer that was replaced, so as to have an output for each of `classes`
    # The SHA-256 of each file beside FILE.py that it imports, by its path from there.
    neighbours: dict[str, str] = field(default_factory=dict, repr=False)
    pad: bool = False  # `resize` is below the input size, and leaves a black border
    like_transformers: bool = False  # files are resized and cropped as its processors do it
    # The ONNX graph, the program or the Hugging Face configuration from which the network is built.
    definition: bytes | None = field(default=None, repr=False)
    location: str = field(default="", repr=False, compare=False)  # of a Hugging Face model's weights
    output: str | None = None  # the name or place of the scores, among the parts that the network returns
    # These are None unless the user said so. What is not said is checked against the data.
    bgr: bool | None = None  # the network takes its channels in OpenCV's order
    exif: bool | None = None
    resize_all: bool | None = None
    class_order: str | None = None
    stated: tuple[str, ...] = ()  # other fields for which the user gave the value that they had anyway
    reading: Reading | None = field(default=None, repr=False, compare=False)  # from its examination
    is_unexamined: bool = field(default=False, repr=False, compare=False)  # stored when the first part was the scores
    is_published: bool = field(default=False, repr=False, compare=False)  # its library gave the weights

    def __post_init__(self) -> None:
        counts = {len(self.mean), len(self.std), self.input_size[0] if self.input_size else 1} - {1}
        if len(counts) > 1 or 0 in counts or min(self.std) <= 0:
            raise InputError("`mean` and `std` each need one value, or one for each channel, and `std` above 0.")
        if max(self.mean) > 1 or max(self.std) > 4:
            raise InputError("`mean` and `std` apply to pixels in [0, 1]. Divide them by 255, as in 125.3/255.")
        if not all(0 < side <= MAX_SIDE for side in (*(self.input_size or ()), self.resize or 1)):
            raise InputError(f"An input size or a resize must be from 1 to {MAX_SIDE} pixels.")
        check_choice(self.interpolation, INTERPOLATIONS, "interpolation")
        check_choice(self.class_order or "index", CLASS_ORDERS, "class order")

    def told(self, **facts: Any) -> ModelCard:
        """Put what the user says in place of what was known. A new input size keeps the margin of the crop."""
        if self.resize and self.input_size and "input_size" in facts and "resize" not in facts:
            facts["resize"] = self.resize * min(facts["input_size"][1:]) // min(self.input_size[1:])
        return replace(self, **facts)

    def reframed(self, resize: Sequence[int], crop: Sequence[int], *, sized: bool = False) -> ModelCard:
        """Frame as torchvision's Resize and CenterCrop, which take one side or two. `sized`: the crop is known."""
        if not (resize or crop):
            return self
        known = self.input_size[1:] if self.input_size else ()
        keeps_crop = sized or (len(resize) == 1 and known and min(known) <= resize[0])
        height, width = (*(sides := crop or (known if keeps_crop else resize)), *sides)[:2]
        card = self.told(input_size=(self.input_size[0] if self.input_size else 3, height, width))
        if not resize:
            return card
        squash, shorter = len(resize) == 2, min(resize)
        stretched = [side * shorter // min(height, width) for side in (height, width)]
        if shorter < min(height, width) or (squash and list(resize) != stretched):
            raise InputError("`resize` must be as large as the crop or larger, and with two sides of its proportions.")
        return replace(card, resize=shorter, squash=squash, pad=False)

    def describe(self) -> dict[str, str]:
        """What a network's user must know, in words."""
        facts = {"input size": "×".join(map(str, self.input_size or ["that of the data"]))}
        if self.resize:
            sides = "both sides in proportion to the crop, the shorter" if self.squash else "the shorter side"
            facts["resize"] = f"{sides} to {self.resize}, {self.interpolation}"
        facts |= {name: ", ".join(f"{value:.6g}" for value in getattr(self, name)) for name in ("mean", "std")}
        if self.classes:
            shown = [*self.classes[:5], "…"] if len(self.classes) > 5 else self.classes
            facts["classes"] = f"{len(self.classes)}: {', '.join(shown)}"
        rare = {"replaced layer": self.head, "output": self.output, "class order": self.class_order}
        rare |= {"channels": "BGR" if self.bgr else None, "EXIF rotation": "ignored" if self.exif is False else None}
        return facts | {name: value for name, value in rare.items() if value}

    def framing(self, shape: Sequence[int]) -> Framing:
        """How files become images of that shape."""
        size = (shape[0], shape[1], shape[2])
        resize, exif = self.told(input_size=size).resize, self.exif is not False
        switches = (self.squash, exif, bool(self.resize_all), self.pad, self.like_transformers)
        return Framing(size, resize, self.interpolation, *switches)


class Classifier(nn.Module):
    """Takes raw pixels in [0, 1], and normalises them for the network."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, card: ModelCard) -> None:
        super().__init__()
        self.network, self.card = network, card
        if isinstance(network, Opaque):
            network.classes = card.classes
        self.register_buffer("mean", torch.tensor(card.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(card.std).view(-1, 1, 1), persistent=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(((images.flip(1) if self.card.bgr else images) - self.mean) / self.std)


def seen_keys(model: nn.Module) -> Tensor:
    """Return the keys of the images that the model, or a part of it, is known to have been trained on."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    found = [torch.from_numpy(vars(part)[_SEEN_KEYS]) for part in parts if _SEEN_KEYS in vars(part)]
    return torch.cat([torch.zeros(0, dtype=torch.long), *found])


def keep_seen_keys(model: nn.Module, keys: Tensor) -> None:
    """Record them on the network, outside its state, so that they stay with its copies and wrappers."""
    vars(model.network if isinstance(model, Classifier) else model)[_SEEN_KEYS] = keys.numpy()
