"""From the settings that a user gives to a recipe."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from traso.errors import InputError, check_choice
from traso.search.strategy import FoundStrategy, Search, Strategy
from traso.sizes import parse_duration, parse_number
from traso.threats import Threat
from traso.training.methods import make_recipe, setting_names
from traso.training.recipe import Recipe

log = logging.getLogger(__name__)
# Settings that are no fields of a `Recipe`.
_OF_ATTACK, _OF_RULES = ("attack_eps", "step_size", "steps"), ("fitness_weights", "eps_floor", "engine")
_OF_SEARCH = {"search_every", "population", "generations", "probe_size", "tolerance", "fitness_weights", "eps_floor"}


def given_strategy(settings: Mapping[str, Any]) -> Strategy | None:
    if not isinstance(strategy := settings.get("strategy"), Search | Strategy | None):
        raise InputError(
            "`strategy` takes what optimize_strategy returned. For an attack of your choice, give `steps`."
        )
    return strategy.best if isinstance(strategy, Search) else strategy


def recipe_for(
    model: nn.Module, budget: Threat, settings: Mapping[str, Any], method: str, preset: str | None, *, fine_tuning: bool
) -> Recipe:
    """Settle the training attack and the search. A strategy is scaled to the run's budget."""
    for key in settings:
        check_choice(key, [*setting_names(method, settings.get("loss")), *_OF_ATTACK, *_OF_RULES], "setting")
    given = {key: value for key, value in settings.items() if value is not None and key != "strategy"}
    if "time" in given and "epochs" in given:
        given["most_epochs"] = given["epochs"]
    if isinstance(given.get("time"), str):
        given["time"] = parse_duration(given["time"])
    has_search_settings = not _OF_SEARCH.isdisjoint(given)
    attack, (weights, eps_floor, engine) = ([given.pop(key, None) for key in keys] for keys in (_OF_ATTACK, _OF_RULES))
    attack = [parse_number(value) if isinstance(value, str) else value for value in attack]
    has_attack = any(value is not None for value in attack)
    if has_attack and method == "traso" and "attack_schedule" not in given:
        log.info("The attack is given, so there is no search. `attack_schedule` adaptive starts one from it.")
        given["attack_schedule"] = "fixed"
    if (has_attack or settings.get("strategy")) and method == "traso" and not fine_tuning:
        # A new model can take the attack that was asked for from its first step.
        given.setdefault("warm_up", given.get("clean_phase", 0.0))
    recipe = make_recipe(method, preset, fine_tuning=fine_tuning, model=model, budget=budget, **given)
    if has_search_settings and recipe.attack_schedule != "adaptive":
        log.warning("This run has no search, so its options do nothing. `attack_schedule` adaptive adds one.")
    strategy = given_strategy(settings)
    strategy = strategy.scaled_to(budget) if isinstance(strategy, FoundStrategy) else strategy
    if has_attack:
        strategy = (strategy or recipe.loss.strategy.times(budget.eps)).told(*attack)
    rules = recipe.rules.told(weights or (), eps_floor, engine or recipe.rules.engine)
    return replace(recipe, strategy=strategy, rules=rules)
