"""Which attacker a step is about, and what may stand beside that attacker's figures."""

from collections.abc import Sequence
from typing import Any, cast

from torch import nn

from traso.data.images import Images
from traso.errors import InputError, check_choice
from traso.models.examination import access_of
from traso.models.outputs import Access
from traso.runtime.model import Model
from traso.threats import Threat
from traso.threats.attacker import ACCESSES, QUERIES, WHITE_BOX, Attacker, gives


def most_access(model: nn.Module | Model, images: Images) -> Access:
    return model.access if isinstance(model, Model) else access_of(model, images)


def choose_attacker(access: str | None, queries: Any, most: Access, known: Sequence[Threat]) -> Attacker:
    """Fill in what was left open: from the `known` budgets of other inputs, else the `most` that the model gives."""
    earlier = next((budget.attacker for budget in known if budget.attacker.only_asks), WHITE_BOX)
    if access is None:
        access = earlier.access if earlier.only_asks else most
    chosen = cast(Access, check_choice(str(access), ACCESSES, "access"))
    if not gives(most, chosen):
        raise InputError(f"The model gives only {most}, and so no {chosen}. Give `access` {most}.")
    if chosen == "gradients":
        return WHITE_BOX
    return Attacker(chosen, (earlier.queries or QUERIES) if queries is None else queries)


def check_same_attacker(what: str, theirs: Attacker, ours: Attacker) -> None:
    """Refuse to put the figures of two attackers together."""
    if theirs != ours:
        options = f"`access` {theirs.access}" + (f" and `queries` {theirs.queries}" if theirs.only_asks else "")
        raise InputError(
            f"{what} is of an attacker with {theirs}, and this evaluation of one with {ours}. "
            f"Their figures are never mixed: make it again, or give {options}."
        )
