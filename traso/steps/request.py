"""The attacks and budgets that a step was asked for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from traso.attacks.method import AttackMethod
from traso.attacks.methods import Attack, plan_asking, plan_attacks
from traso.attacks.suites import SUITES
from traso.data.images import Images
from traso.errors import InputError, check_choice, look_up
from traso.models.classifier import Classifier
from traso.steps.access import choose_attacker, most_access
from traso.threats import (
    L0,
    Anything,
    Patch,
    Spatial,
    Threat,
    Union,
    choose_budgets,
    in_order,
    ordered_budgets,
    read_threat,
)
from traso.threats.attacker import WHITE_BOX

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Budgets:
    """What the user said of the threat model."""

    eps: Sequence[float] = ()
    norm: str | Threat | None = None
    quantize: bool = False
    threats: Sequence[str | Threat] = ()  # each with its size, in place of the first two

    def resolve(self, model: nn.Module, known: Sequence[Threat] = ()) -> list[Threat]:
        """Fill in the rest: from the `known` budgets of other inputs, else the model's own, else L∞ 8/255."""
        if self.threats:
            if self.eps or self.norm:
                raise InputError("`norm` and `eps` are the short form of `threat`. Give one or the other.")
            given = [read_threat(own) if isinstance(own, str) else own for own in self.threats]
            return ordered_budgets([own for threat in given for own in threat.members], quantize=self.quantize)
        if isinstance(self.norm, Threat):
            return choose_budgets(self.eps, None, [self.norm], quantize=self.quantize or self.norm.quantize)
        trained_for = [model.card.budget] if isinstance(model, Classifier) and model.card.budget else []
        known = [budget for budget in known if budget.bounded] or trained_for
        return choose_budgets(self.eps, self.norm, known, quantize=self.quantize)

    def one(self, model: nn.Module, known: Sequence[Threat] = ()) -> Threat:
        """Resolve a single budget. Of a model that was trained for a union, that is by default the first."""
        if len(budgets := self.resolve(model, known)) > 1 and (self.eps or self.threats):
            raise InputError("This step takes one `eps` and one `threat`. Run it once for each.")
        return budgets[0]

    def union(self, model: nn.Module, known: Sequence[Threat] = ()) -> Threat:
        """Resolve one budget of each kind."""
        if len((union := Union.of_largest(budgets := self.resolve(model, known))).members) < len(budgets):
            raise InputError("This step takes one `eps` of each kind. Run it once for each.")
        return union


@dataclass(frozen=True)
class AttackRequest:
    attacks: Sequence[Any] | None = None  # None: the step's default, unless there is a suite
    budgets: Budgets = field(default_factory=Budgets)
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the attacks named; a suite has its own
    suite: str | None = None
    target: int | str | None = None  # a class's index or name, "random" or "column"
    more: Mapping[str, AttackMethod] = field(default_factory=dict)  # besides those of the table
    first: int | None = None  # rows of the test split
    access: str | None = None  # None: that of the other inputs, else the most that the model gives

    def chosen(self, images: Images) -> Images:
        """Return those of the test images that are among the `first`."""
        if self.first is None:
            return images
        if not len(chosen := images[images.index < self.first]):
            raise InputError(f"The first {self.first} test images are all training images too. Raise `first`.")
        found, classes = (len(own.labels.unique()) for own in (chosen, images))
        if 4 * found <= min(2 * classes, len(chosen)):
            log.warning(
                "The first %d images have %d of the %d classes. `limit` takes a fair sample.",
                len(chosen),
                found,
                classes,
            )
        return chosen

    @property
    def names_adaptive(self) -> bool:
        """Whether it asks for the attack that knows the detector."""
        return any(isinstance(one, str) and one.lower().partition("-")[0] == "adaptive" for one in self.attacks or ())

    def budgets_for(self, model: nn.Module, images: Images, known: Sequence[Threat] = ()) -> list[Threat]:
        """Resolve the budgets, and give them their attacker."""
        budgets = self.budgets.resolve(model, [replace(budget, attacker=WHITE_BOX) for budget in known])
        if self.access is None and not any(own.has_steps or own.attacker.only_asks for own in (*budgets, *known)):
            # Gradients would be of no use here, so a model loses nothing by hiding them.
            return budgets
        queries, most = self.settings.get("queries"), most_access(model, images)
        attacker = choose_attacker(self.access, queries, most, [*budgets, *known])
        return [replace(budget, attacker=attacker) for budget in budgets]

    def plan(
        self, model: nn.Module, images: Images, default: str, known: Sequence[Threat] = ()
    ) -> tuple[list[Attack], list[Threat]]:
        """Return the attacks to run, and the budgets to report at. The `default` is for a model with gradients."""
        if self.names_adaptive and "adaptive" not in self.more:
            raise InputError(
                "The adaptive attack needs a detector to get past. Give `detector`, or use evaluate_guard."
            )
        budgets, settings = self.budgets_for(model, images, known), self.settings
        for budget in budgets:
            budget.check_fits(images.shape)
        if (attacker := budgets[0].attacker).only_asks:
            if self.suite:
                raise InputError(f"A suite needs gradients, and this attacker gets {attacker}. Leave it out.")
            settings = {key: value for key, value in settings.items() if key != "queries"}
        attacks = look_up(self.suite, SUITES, "suite")(budgets) if self.suite else []
        named = [name for name in self.attacks or () if name != "none"]
        if self.attacks is None and attacker.only_asks:
            attacks += plan_asking(budgets, settings, self._target(model))
        elif self.attacks is None and not self.suite:
            if any(isinstance(budget, Anything) for budget in budgets):
                raise InputError("The threat any is for an attack of your own. Name one.")
            # Plain PGD does poorly outside a ball.
            named = ["ensemble" if any(isinstance(own, L0 | Patch | Spatial) for own in budgets) else default]
        attacks += plan_attacks(named, budgets, settings, self._target(model), self.more)
        if self.suite and not (self.budgets.eps or self.budgets.threats):
            budgets = sorted({one.budget for one in attacks if one.budget.bounded}, key=in_order)
        return attacks, budgets

    def _target(self, model: nn.Module) -> int | str | None:
        target, names = self.target, model.card.classes if isinstance(model, Classifier) else ()
        if not isinstance(target, str) or target == "random" or (target == "column" and target not in names):
            return target
        if target in names or not (target.isdecimal() and len(target) < 10):
            return names.index(check_choice(target, names, "target class"))
        return int(target)


def fingerprint(attacks: Sequence[Attack]) -> list[Any]:
    """Describe attacks in plain values, for a journal."""
    return [[attack.describe(), repr(attack.budget)] for attack in attacks]
