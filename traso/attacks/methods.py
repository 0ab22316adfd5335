"""The table of attacks, and how they are asked for by name."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from traso.attacks.apgd import apgd, apgd_t
from traso.attacks.autoattack import autoattack, fab, square
from traso.attacks.cw import cw
from traso.attacks.deepfool import deepfool
from traso.attacks.ensemble import ensemble
from traso.attacks.method import AttackMethod
from traso.attacks.pgd import bim, fgsm, pgd
from traso.attacks.torchattacks import torchattacks_method
from traso.errors import InputError, look_up
from traso.threats.balls import L2, Linf
from traso.threats.threat import Threat
from traso.usercode import names_file, read_reference

_following_gradients = partial(AttackMethod, needs_gradients=True)
_in_balls = partial(AttackMethod, threats=(Linf, L2))
METHODS = {
    "fgsm": _following_gradients(fgsm, targeted=True),
    "bim": _following_gradients(bim, targeted=True),
    "pgd": _following_gradients(pgd, targeted=True),
    "apgd": _following_gradients(apgd, targeted=True),
    "apgd-t": _following_gradients(apgd_t),
    "cw": _following_gradients(cw, bounded=False, targeted=True),
    "deepfool": _following_gradients(deepfool, bounded=False),
    "ensemble": _in_balls(ensemble, thorough=True, checks_gradients=True),
    "autoattack": _in_balls(autoattack, thorough=True),
    "fab": _in_balls(fab, needs_gradients=True),
    "square": _in_balls(square),
}
_COUNTS = ("steps", "restarts", "rivals", "candidates", "queries", "search")
_MAX_COUNT = 1_000_000


@dataclass(frozen=True)
class Attack:
    """A method with its budget and settings: one column of a table, or one adversarial set."""

    name: str  # as asked for, such as "pgd-20"
    method: AttackMethod
    budget: Threat
    settings: Mapping[str, Any] = field(default_factory=dict)
    target: int | str | None = None  # a class, or "random"
    source: str | None = None  # the fingerprint of a user's file

    def describe(self) -> dict[str, Any]:
        """All that decides its examples, apart from the budget and the seed."""
        settings = {**self.method.defaults, **self.settings}
        plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str | None)}
        return {"name": self.name, "settings": plain, "target": self.target, "source": self.source}


def plan_attacks(
    names: Sequence[str],
    budgets: Sequence[Threat],
    settings: Mapping[str, Any] | None = None,
    target: int | str | None = None,
    more: Mapping[str, AttackMethod] | None = None,
) -> list[Attack]:
    """Each named attack, of METHODS or `more`, at each budget. A setting goes to those that take it, and one must."""
    attacks, settings = [], settings or {}
    for name in dict.fromkeys(names):
        name, method, fixed, source = _find_method(name, {**METHODS, **(more or {})})
        if fixed and settings.get("steps", fixed["steps"]) != fixed["steps"]:
            raise InputError(
                f"{name} takes {fixed['steps']} steps, and steps is {settings['steps']}. Give one of the two."
            )
        own = {key: value for key, value in settings.items() if key in method.defaults} | fixed
        for key, value in own.items():
            _check_setting(name, key, value, method.defaults[key], is_own=source is not None)
        if target is not None and not method.targeted:
            aimed = ", ".join(key for key, known in METHODS.items() if known.targeted)
            raise InputError(f"{name} takes no target. These do: {aimed}.")
        unbounded = L2(math.inf, budgets[0].quantize)
        for budget in budgets if method.bounded else [unbounded]:
            if method.bounded and not isinstance(budget, method.threats):
                raise InputError(f"{name} needs --norm {' or '.join(kind.norm for kind in method.threats)}.")
            label = f"{name}-targeted" if target is not None else name
            attacks.append(Attack(label, method, budget, own, target, source))
    taken = sorted({key for attack in attacks for key in attack.method.defaults})
    if unused := [key for key in settings if key not in taken]:
        raise InputError(
            f"No attack among {', '.join(names) or 'none'} has the setting {unused[0]!r}. "
            + (f"They have: {', '.join(taken)}." if taken else "Leave it out.")
        )
    return attacks


def without_thorough(attacks: Sequence[Attack], budgets: Sequence[Threat]) -> list[Threat]:
    """The budgets at which none of the attacks gives a figure that can be quoted."""
    return [budget for budget in budgets if not any(a.method.thorough and a.budget.covers(budget) for a in attacks)]


def column_names(named: Sequence[tuple[str, Threat]]) -> list[str]:
    """Distinct labels. Where there are several budgets, each label carries its own."""
    several = len({(budget.norm, budget.eps) for _, budget in named if budget.bounded}) > 1
    labels: list[str] = []
    for name, budget in named:
        label = f"{name}/{budget.key}" if several and budget.bounded else name
        free = (label, *(f"{label}.{number}" for number in range(2, len(named) + 2)))
        labels.append(next(candidate for candidate in free if candidate not in labels))
    return labels


def _find_method(
    name: str, methods: Mapping[str, AttackMethod]
) -> tuple[str, AttackMethod, dict[str, int], str | None]:
    if names_file(name):
        source, function = read_reference(name)
        return function, AttackMethod(source.load(function)), {}, source.fingerprint
    if name.startswith("torchattacks:"):
        return name, torchattacks_method(name.partition(":")[2]), {}, None
    name = name.lower()
    counted = re.fullmatch(r"(.+)-([0-9]{1,9})", name)
    method = look_up(counted[1] if counted else name, methods, "attack")
    if counted and "steps" not in method.defaults:
        raise InputError(f"{counted[1]} takes no number of steps. Use {counted[1]!r}.")
    return name, method, {"steps": int(counted[2])} if counted else {}, None


def _check_setting(attack: str, key: str, value: Any, default: Any, *, is_own: bool) -> None:
    """In a user's own attack a name may mean anything, so only the type of its default counts."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    known = None if is_own else key
    if known in _COUNTS:
        fits, expected = type(value) is int and 1 <= value <= _MAX_COUNT, f"a count from 1 to {_MAX_COUNT:,}"
    elif known in ("step_size", "alpha", "lr", "c"):
        fits, expected = is_number and value > 0, "a number above 0"
    elif isinstance(default, bool):
        fits, expected = isinstance(value, bool), "true or false"
    elif known in ("confidence", "overshoot"):
        fits, expected = is_number and value >= 0, "a number, 0 or more"
    elif isinstance(default, int | float):
        fits, expected = is_number, "a number"
    else:
        return
    if not fits:
        raise InputError(f"{key} of {attack} must be {expected}; got {value!r}.")
