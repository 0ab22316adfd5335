"""The interface of a threat model."""

import math
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from traso.errors import InputError
from traso.threats.attacker import WHITE_BOX, Attacker

# Float32 pixels can lie this far outside a budget that they meet exactly.
SLACK = 1e-6
LEVELS = 255


def per_image(values: Tensor) -> Tensor:
    """Shape a value for each image so that it broadcasts over NCHW pixels."""
    return values.view(-1, 1, 1, 1)


def round_to_bytes(images: Tensor) -> Tensor:
    return (images * LEVELS).round() / LEVELS


@dataclass(frozen=True)
class Threat(ABC):
    """The set of images that an attacker may put in place of a clean one.

    Every method takes and returns NCHW images in [0, 1], so the set need be no ball around the clean image.
    Searches and schedules scale `eps`, so it may be any real number. A subclass that is a frozen dataclass may add
    fields of plain numbers with defaults, which are stored with it.
    """

    eps: float  # its size, in the unit of `distance`
    quantize: bool = False  # examples must fit an 8-bit file
    attacker: Attacker = field(default=WHITE_BOX, kw_only=True)

    norm: ClassVar[str]  # its name in options and artifacts
    title: ClassVar[str]  # and for a person
    standard_eps: ClassVar[float]
    aliases: ClassVar[tuple[str, ...]] = ()
    max_eps: ClassVar[float] = math.inf  # at which it allows any image
    least_8_bit_eps: ClassVar[float] = 0.0  # up to which an 8-bit image cannot change
    takes_signs: ClassVar[bool] = False  # whether a step moves every pixel equally far
    is_sparse: ClassVar[bool] = False  # whether pixels compete for the budget
    has_steps: ClassVar[bool] = True  # whether a gradient can be followed within it

    def __post_init__(self) -> None:
        if not self.eps >= 0:
            raise InputError(f"The budget must be zero or more, such as 8/255; got {self.eps}.")

    @abstractmethod
    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """For each image, the least `eps` that would allow it; infinite if none would."""

    @abstractmethod
    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """The allowed images that are nearest to these."""

    @abstractmethod
    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Random allowed images. The generator may be on another device than the images."""

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor, clean: Tensor) -> Tensor:
        """Step along the gradient, within the set. A `size` of `eps` is the way from the clean image to its edge."""
        raise InputError(f"No gradient can be followed under {self}.")

    @classmethod
    def of(cls, sizes: list[float]) -> Self:
        """The threat with the numbers that follow its name, or the standard one without any."""
        if len(sizes) > 1:
            raise InputError(f"The threat {cls.norm} takes one size. Name it once for each.")
        return cls(*sizes or [cls.standard_eps])  # type: ignore[arg-type]

    def check_fits(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Refuse images of this shape, if the threat makes no sense for them."""

    @property
    def members(self) -> tuple[Threat, ...]:
        """The threats of which it is the union."""
        return (self,)

    def for_each(self, sizes: Tensor) -> Self:
        """The threat with an `eps` for each image, to `project` and `step` by. Only the norms take one."""
        object.__setattr__(threat := copy(self), "eps", sizes)
        return threat

    def jitter(self, images: Tensor, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Move allowed images at random off the clean ones, at which some losses have no gradient."""
        return torch.where(per_image(self.distance(images, clean) > 0), images, self.sample(clean, generator))

    def round(self, images: Tensor, clean: Tensor) -> Tensor:
        """Round allowed images to 8 bits, without leaving the set."""
        return round_to_bytes(images)

    def contains(self, images: Tensor, clean: Tensor) -> Tensor:
        """Which of the images are allowed."""
        return self.distance(images, clean) <= self.eps + SLACK

    def project_and_round(self, images: Tensor, clean: Tensor) -> Tensor:
        """Put images in the form in which they are judged and stored: finite, allowed, and 8-bit if asked."""
        images = self.project(torch.where(images.isfinite(), images, clean), clean)
        return self.round(images, clean) if self.quantize else images

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.eps)

    def covers(self, other: Threat) -> bool:
        """Whether an attack under this threat is one under the other."""
        same_kind = type(self) is type(other) and replace(self, eps=other.eps, quantize=other.quantize) == other
        return same_kind and abs(self.eps - other.eps) <= SLACK

    def times(self, factor: float) -> Self:
        return replace(self, eps=min(factor * self.eps, self.max_eps))

    @classmethod
    def format(cls, size: float, *, roughly: bool = False) -> str:
        return f"{size:.3g}" if roughly else f"{size:g}"

    @property
    def key(self) -> str:
        """A label that MLflow accepts in a metric's name."""
        return f"{self.norm}-{self.format(self.eps).replace('/', '_').replace('+', '')}"

    @property
    def size_in_words(self) -> str:
        return self.format(self.eps) if self.bounded else "unbounded"

    def __str__(self) -> str:
        name = f"{self.title} {self.size_in_words}".strip()
        return f"{name}{', 8-bit' if self.quantize else ''}{self.attacker.suffix}"
