"""An attack function, and what must be known in order to run it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from traso.threats.threat import Threat


@dataclass(frozen=True)
class AttackMethod:
    run: Callable[..., Tensor]  # (task, **settings) -> images
    bounded: bool = True  # False: it seeks the nearest example, and takes no budget
    targeted: bool = False  # whether it follows `task.targets`
    thorough: bool = False  # whether its figure alone can be trusted
    checks_gradients: bool = False  # whether it looks for masked gradients itself
    needs_gradients: bool = False  # whether it is helpless without them
    threats: tuple[type[Threat], ...] = (Threat,)  # those that it can attack under
    settings: Mapping[str, Any] | None = None  # with their defaults; None: those of `run`

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        if self.settings is not None:
            return self.settings
        return {p.name: p.default for p in list(inspect.signature(self.run).parameters.values())[1:]}
