"""Training for a union at the cost of one threat: each batch gets one of them (E-AT; Croce and Hein, 2022)."""

import math

import torch
from torch import Tensor

from traso.search.strategy import Strategy
from traso.threats import L1, L2, Linf, Threat

# For the threats beside the first, in multiples of the budget. Fewer steps let a model mask its gradients in L1.
_OF_OTHERS = Strategy(1, 0.4, 6)
_MEMORY, _LEAST_ERROR = 0.95, 0.05


class Turns:
    """Draws each batch's threat in proportion to the running error under it."""

    def __init__(self, union: Threat) -> None:
        self._threats = [own for own in union.members if not _comes_free(own, union)]
        self.errors = torch.ones(len(self._threats))

    def draw(self, strategy: Strategy, generator: torch.Generator) -> tuple[Threat, Strategy]:
        """The next threat, with its attack. `strategy` is the first threat's, and gives the share of the full size."""
        if len(self._threats) == 1:
            return self._threats[0], strategy
        chances = self.errors.clamp_min(_LEAST_ERROR).to(generator.device)
        first, threat = self._threats[0], self._threats[int(chances.multinomial(1, generator=generator))]
        return threat, strategy if threat is first else _OF_OTHERS.times(threat.eps * strategy.eps / first.eps)

    @property
    def has_choice(self) -> bool:
        return len(self._threats) > 1

    def note(self, threat: Threat, wrong: Tensor) -> None:
        place = self._threats.index(threat)
        self.errors[place] = _MEMORY * self.errors[place] + (1 - _MEMORY) * float(wrong.float().mean())


def _comes_free(threat: Threat, union: Threat) -> bool:
    """Whether it is an L2 ball that lies about within the convex hull of the union's L∞ and L1 balls."""
    sizes = {type(own): own.eps for own in union.members}
    return isinstance(threat, L2) and threat.eps <= math.sqrt(sizes.get(Linf, 0) * sizes.get(L1, 0))
