"""The attacks that `attack` and `evaluate` were asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from traso.attacks.methods import Attack, plan_attacks
from traso.attacks.suites import SUITES
from traso.detect.calibration.fitting import family_of
from traso.detect.detector import Detector
from traso.detect.evaluation.adaptive import adaptive_method
from traso.errors import InputError, look_up
from traso.store.kinds.budgets import encode_budget
from traso.threats.threat import Threat


def plan(
    names: Sequence[str],
    default: str,
    suite: str | None,
    budgets: Sequence[Threat],
    settings: Mapping[str, Any],
    target: int | str | None = None,
    detector: Detector | None = None,
) -> list[Attack]:
    """A suite has its own settings; those given go to the attacks that were named."""
    from_suite = look_up(suite, SUITES, "suite")(budgets) if suite else []
    named = [name for name in names if name != "none"] if names or suite else [default]
    if detector is None and asks_for_adaptive(named):
        raise InputError("The adaptive attack needs the detector that it is to get past. Give one with --detector.")
    more = {"adaptive": adaptive_method(detector)} if detector else {}
    return from_suite + plan_attacks(named, budgets, settings, target, more)


def asks_for_adaptive(names: Sequence[str]) -> bool:
    return any(family_of(name.lower()) == "adaptive" for name in names)


def fingerprint(attacks: Sequence[Attack]) -> list[Any]:
    return [[attack.describe(), encode_budget(attack.budget)] for attack in attacks]
