"""The threat that allows anything, and several threats as one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from traso.errors import InputError
from traso.threats.threat import Threat, per_image


class Anything(Threat):
    """Any image at all, so that a user's own transformation is judged as it is."""

    norm, title, standard_eps, max_eps, has_steps = "any", "any change", 1.0, 1.0, False

    def __post_init__(self) -> None:
        if self.eps != self.standard_eps:
            raise InputError("The threat any has no size. Leave it out.")

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return (images - clean).abs().amax((1, 2, 3))

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return images.clamp(0, 1)

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return torch.rand(clean.shape, generator=generator, device=generator.device).to(clean)

    @property
    def size_in_words(self) -> str:
        return ""


@dataclass(frozen=True)
class Union(Threat):
    """Whatever one of several threats allows. Attacks run under each of those. Its own `eps` is 1."""

    threats: tuple[Threat, ...] = ()
    norm, title, standard_eps, has_steps = "union", "union", 1.0, False

    @classmethod
    def of_largest(cls, budgets: list[Threat]) -> Threat:
        """The union of the last budget of each kind, which is that budget itself if there is one kind."""
        first, *others = last = tuple({budget.norm: budget for budget in budgets}.values())
        return cls(1.0, first.quantize, threats=last, attacker=first.attacker) if others else first

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.threats

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        return torch.stack([own.distance(images, clean) / own.eps for own in self.threats]).nan_to_num(0.0).amin(0)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        first, *others = (own.project(images, clean) for own in self.members)
        for other in others:
            gaps = [(own - images).square().sum((1, 2, 3)) for own in (first, other)]
            first = torch.where(per_image(gaps[0] <= gaps[1]), first, other)
        return first

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        return self.members[0].sample(clean, generator)

    @property
    def key(self) -> str:
        return "union"

    def __str__(self) -> str:
        return f"the union of {', '.join(map(str, self.members))}"
