"""What an attacker may learn from the model."""

from dataclasses import dataclass
from typing import get_args

from traso.errors import InputError, check_choice
from traso.models.outputs import Access

ACCESSES: tuple[Access, ...] = get_args(Access)  # the most first
QUERIES, MAX_QUERIES = 5000, 1_000_000


def gives(access: Access, needed: Access) -> bool:
    return ACCESSES.index(access) <= ACCESSES.index(needed)


@dataclass(frozen=True)
class Attacker:
    """One who has the model's gradients; or who can only ask it for scores or labels, so often about each image."""

    access: Access = "gradients"
    queries: int | None = None

    def __post_init__(self) -> None:
        check_choice(str(self.access), ACCESSES, "access")
        if self.only_asks and not (type(self.queries) is int and 1 <= self.queries <= MAX_QUERIES):
            raise InputError(f"`queries` must be a count from 1 to {MAX_QUERIES:,}; got {self.queries!r}.")

    @property
    def only_asks(self) -> bool:
        return self.access != "gradients"

    @property
    def suffix(self) -> str:
        """What follows a threat's name. Gradients go without saying."""
        return f", {self}" if self.only_asks else ""

    def metrics(self) -> dict[str, float | None]:
        return {f"access/{self.access}": True, "query_limit": self.queries} if self.only_asks else {}

    def __str__(self) -> str:
        return f"{self.access} only, {self.queries:,} queries" if self.only_asks else "gradients"


WHITE_BOX = Attacker()
