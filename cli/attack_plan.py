"""The attacks that `attack` and `evaluate` were asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from traso.attacks.methods import Attack, plan_attacks
from traso.attacks.suites import SUITES
from traso.budget import Budget
from traso.errors import look_up
from traso.store.budgets import encode_budget


def plan(
    names: Sequence[str],
    default: str,
    suite: str | None,
    budgets: Sequence[Budget],
    settings: Mapping[str, Any],
    target: int | str | None = None,
) -> list[Attack]:
    """A suite has its own settings; those given go to the attacks that were named."""
    from_suite = look_up(suite, SUITES, "suite")(budgets) if suite else []
    named = [name for name in names if name != "none"] if names or suite else [default]
    return from_suite + plan_attacks(named, budgets, settings, target)


def fingerprint(attacks: Sequence[Attack]) -> list[Any]:
    return [[attack.describe(), encode_budget(attack.budget)] for attack in attacks]
