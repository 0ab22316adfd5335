"""An attack function, and what must be known in order to run it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from traso.functions import as_function, settings_of, unwrapped
from traso.models.outputs import Access
from traso.threats import Threat


@dataclass(frozen=True)
class AttackMethod:
    run: Callable[..., Tensor]  # (task, **settings) -> images
    bounded: bool = True  # False: it seeks the nearest example, and takes no budget
    targeted: bool = False  # whether it follows `task.targets`
    thorough: bool = False  # whether its figure alone can be trusted
    checks_gradients: bool = False  # whether it looks for masked gradients itself
    needs_gradients: bool = False  # whether it is helpless without them
    asks_for: Access | None = None  # scores or labels, if it needs no more and lets its queries be counted
    threats: tuple[type[Threat], ...] = (Threat,)  # those that it can attack under
    settings: Mapping[str, Any] | None = None  # with their defaults; None: those of `run`
    is_own: bool = False  # a user's: it is seeded, held near the budget, and blamed for its errors
    source: str | None = None  # the fingerprint of a user's file

    @classmethod
    def own(cls, run: Callable[..., Tensor], source: str | None = None) -> AttackMethod:
        """A user's function. It takes a target only if it has the attribute `targeted = True`."""
        targeted = getattr(run, "targeted", getattr(unwrapped(run), "targeted", False))
        run = as_function(run)
        return cls(run, targeted=bool(targeted), settings=settings_of(run), is_own=True, source=source)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        return settings_of(self.run) if self.settings is None else self.settings
