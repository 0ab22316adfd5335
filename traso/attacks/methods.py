"""The table of attacks, and how they are asked for."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from traso.attacks.apgd import apgd, apgd_t
from traso.attacks.autoattack import autoattack, fab, square
from traso.attacks.cw import cw
from traso.attacks.deepfool import deepfool
from traso.attacks.ensemble import ensemble
from traso.attacks.method import AttackMethod
from traso.attacks.nearest import nearest
from traso.attacks.pgd import bim, fgsm, pgd
from traso.attacks.rays import rays
from traso.attacks.torchattacks import torchattacks_method
from traso.attacks.walk import walk
from traso.errors import InputError, look_up
from traso.functions import check_type, is_number, name_of
from traso.threats import L0, L1, L2, Anything, Ball, Linf, Patch, Spatial, Threat, check_supported
from traso.threats.attacker import QUERIES, Attacker, gives
from traso.usercode import names_file, read_reference

AttackSpec = str | Callable[..., Tensor]  # a name, FILE.py:NAME, or a function of a task
_following_gradients = partial(AttackMethod, needs_gradients=True)
_in_linf_or_l2 = partial(AttackMethod, threats=(Linf, L2))
NORMS = (Linf, L2, L1, L0)
METHODS = {
    "fgsm": _following_gradients(fgsm, targeted=True),
    "bim": _following_gradients(bim, targeted=True),
    "pgd": _following_gradients(pgd, targeted=True),
    "apgd": _following_gradients(apgd, targeted=True, threats=(Ball,)),
    "apgd-t": _following_gradients(apgd_t, threats=(Ball,)),
    "cw": _following_gradients(cw, bounded=False, targeted=True),
    "deepfool": _following_gradients(deepfool, bounded=False),
    "ensemble": AttackMethod(ensemble, thorough=True, checks_gradients=True, threats=(*NORMS, Patch, Spatial)),
    "nearest": _following_gradients(nearest, bounded=False, threats=NORMS),
    "autoattack": _in_linf_or_l2(autoattack, thorough=True),
    "fab": _in_linf_or_l2(fab, needs_gradients=True),
    "square": _in_linf_or_l2(square, asks_for="scores"),
    "rays": AttackMethod(rays, asks_for="labels", threats=(Linf,), settings={"queries": QUERIES}),
    "walk": AttackMethod(walk, asks_for="labels", threats=(L2,), settings={"queries": QUERIES}),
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
    target: int | str | None = None  # a class, "random", or "column" for the data's own

    @property
    def asker(self) -> Attacker | None:
        """What its oracle allows, if it only asks."""
        if self.method.asks_for:
            return Attacker(self.method.asks_for, {**self.method.defaults, **self.settings}["queries"])
        return self.budget.attacker if self.budget.attacker.only_asks else None

    def describe(self) -> dict[str, Any]:
        """All that decides its examples, apart from the budget and the seed."""
        settings = {**self.method.defaults, **self.settings}
        plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str | None)}
        return {"name": self.name, "settings": plain, "target": self.target, "source": self.method.source}


def plan_attacks(
    specs: Sequence[AttackSpec],
    budgets: Sequence[Threat],
    settings: Mapping[str, Any] | None = None,
    target: int | str | None = None,
    more: Mapping[str, AttackMethod] | None = None,
) -> list[Attack]:
    """Plan each attack at each budget. Names are of METHODS or `more`. A setting goes to those that take it."""
    attacks, settings = list[Attack](), settings or {}
    for spec in (spec for place, spec in enumerate(specs) if spec not in specs[:place]):
        name, method, fixed = _find_method(spec, {**METHODS, **(more or {})})
        if fixed and settings.get("steps", fixed["steps"]) != fixed["steps"]:
            raise InputError(f"{name} takes {fixed['steps']} steps, and `steps` is {settings['steps']}. Give only one.")
        own = {key: value for key, value in settings.items() if key in method.defaults} | fixed
        own |= _within_access(name, method, budgets)
        for key, value in own.items():
            # In a user's attack a name may mean anything.
            if not method.is_own:
                _check_range(name, key, value)
            check_type(name, key, value, method.defaults[key])
        if target is not None and not method.targeted:
            able = ", ".join(key for key, known in METHODS.items() if known.targeted)
            fix = f"If it follows task.targets, set {name}.targeted = True" if method.is_own else f"These do: {able}"
            raise InputError(f"{name} takes no target. {fix}.")
        check_supported(name, budgets, method.threats)
        if method.bounded and method.needs_gradients and (flat := [own for own in budgets if not own.has_steps]):
            raise InputError(f"{name} follows gradients, which {flat[0]} does not allow. Name no attack, or your own.")
        label = name if target is None else f"{name}-targeted"
        threats = budgets if method.bounded else _unbounded(method, budgets)
        attacks += [Attack(label, method, threat, own, target) for threat in threats]
    taken = sorted({key for attack in attacks for key in attack.method.defaults})
    if unused := [key for key in settings if key not in taken]:
        names = ", ".join(dict.fromkeys(attack.name for attack in attacks))
        fix = f"They have: {', '.join(taken)}" if taken else "Leave it out"
        raise InputError(f"No attack among {names or 'none'} has the setting `{unused[0]}`. {fix}.")
    return attacks


def _unbounded(method: AttackMethod, budgets: Sequence[Threat]) -> list[Threat]:
    """The norms in which a method seeks the nearest example: those of the budgets if it has a choice, or else L2."""
    if method.threats != NORMS:
        return [L2(math.inf, budgets[0].quantize)]
    return list(dict.fromkeys(replace(own, eps=math.inf) for own in budgets))


def asking_attack(budget: Threat) -> str:
    """Name the default attack of an attacker who only asks."""
    if not isinstance(budget, Linf | L2):
        raise InputError(f"No built-in attack serves under {budget}. Take `norm` linf or l2, or an attack of your own.")
    return "square" if budget.attacker.access == "scores" else "walk" if isinstance(budget, L2) else "rays"


def plan_asking(
    budgets: Sequence[Threat], settings: Mapping[str, Any] | None = None, target: int | str | None = None
) -> list[Attack]:
    return [one for budget in budgets for one in plan_attacks([asking_attack(budget)], [budget], settings, target)]


def strongest_attack(budget: Threat) -> Attack:
    """The ensemble, or where that cannot run PGD, whose figure is marked unreliable."""
    return plan_attacks(["ensemble" if isinstance(budget, METHODS["ensemble"].threats) else "pgd-50"], [budget])[0]


def without_thorough(attacks: Sequence[Attack], budgets: Sequence[Threat]) -> list[Threat]:
    """The budgets at which none of the attacks gives a figure that can be quoted."""
    # Under any change, the figure is that of the user's own attack, and no other could add to it.
    open_to_more = [budget for budget in budgets if not isinstance(budget, Anything)]
    return [own for own in open_to_more if not any(a.method.thorough and a.budget.covers(own) for a in attacks)]


def column_names(named: Sequence[tuple[str, Threat]]) -> list[str]:
    """Distinct labels. Where there are several budgets, each label carries its own."""
    several = len({(budget.norm, budget.eps) for _, budget in named if budget.bounded}) > 1
    labels: list[str] = []
    for name, budget in named:
        label = f"{name}/{budget.key}" if several and budget.bounded else name
        if not budget.bounded and any(other == name and own.norm != budget.norm for other, own in named):
            label = f"{name}/{budget.norm}"
        free = (label, *(f"{label}.{number}" for number in range(2, len(named) + 2)))
        labels.append(next(candidate for candidate in free if candidate not in labels))
    return labels


def _find_method(spec: AttackSpec, methods: Mapping[str, AttackMethod]) -> tuple[str, AttackMethod, dict[str, int]]:
    """The attack's name, its method, and the settings that the name fixes."""
    if not isinstance(spec, str):
        return name_of(spec), AttackMethod.own(spec), {}
    if names_file(spec):
        source, name = read_reference(spec)
        return name, AttackMethod.own(source.load(name), source.fingerprint), {}
    if spec.startswith("torchattacks:"):
        return spec, torchattacks_method(spec.partition(":")[2]), {}
    name = spec.lower()
    counted = re.fullmatch(r"(.+)-([0-9]{1,9})", name)
    method = look_up(counted[1] if counted else name, methods, "attack")
    if counted and "steps" not in method.defaults:
        raise InputError(f"{counted[1]} takes no number of steps. Use {counted[1]!r}.")
    return name, method, {"steps": int(counted[2])} if counted else {}


def _within_access(name: str, method: AttackMethod, budgets: Sequence[Threat]) -> dict[str, Any]:
    """Refuse a method that needs more than the attacker has. Returns the settings that the attacker decides."""
    if not budgets or not (attacker := budgets[0].attacker).only_asks:
        return {}
    if not (method.is_own or gives(attacker.access, needed := method.asks_for or "gradients")):
        fix = asking_attack(budgets[0])
        raise InputError(
            f"{name} needs {needed}, and this attacker gets no {needed}: only {attacker.access}. Use {fix}."
        )
    return {"queries": attacker.queries} if "queries" in method.defaults else {}


def _check_range(attack: str, key: str, value: Any) -> None:
    if key in _COUNTS and not (type(value) is int and 1 <= value <= _MAX_COUNT):
        raise InputError(f"`{key}` of {attack} must be a count from 1 to {_MAX_COUNT:,}; got {value!r}.")
    if key in ("step_size", "alpha", "lr", "c") and not (is_number(value) and value > 0):
        raise InputError(f"`{key}` of {attack} must be a number above 0; got {value!r}.")
    if key in ("confidence", "overshoot") and not (is_number(value) and value >= 0):
        raise InputError(f"`{key}` of {attack} must be a number, 0 or more; got {value!r}.")
