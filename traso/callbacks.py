"""How progress and partial results leave long computations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

# Called with a job's name, the work done and the work in all.
Progress = Callable[[str, float, float], None]


class Journal(Protocol):
    """Returns the result of `compute`, or the one that an interrupted run kept under the same name."""

    def __call__(self, name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]: ...


def no_progress(job: str, done: float, total: float) -> None:
    """Report nothing."""


def no_journal(name: str, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    return compute()
