"""Whether an earlier evaluation met the same images and attacks as a new one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from traso.attacks.methods import METHODS, Attack, plan_attacks
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.threats import Threat

# What an attack describes of itself, and its budget.
Described = tuple[Mapping[str, Any], Threat]
UNPAIRED = -1
GIVE_THE_MODEL = "or give the baseline's model as `baseline`"


def places_in(earlier: Evaluation, keys: Tensor, rows: Tensor) -> Tensor:
    """Find each image in the evaluation by its key, or mark it UNPAIRED. Copies of an image pair off one to one."""
    known = {pair: place for place, pair in enumerate(_pairs(earlier.keys, earlier.source_index))}
    places = [known.pop(pair, UNPAIRED) for pair in _pairs(keys, rows)]
    moved = defaultdict[int, list[int]](list)
    for (key, _), place in reversed(known.items()):
        moved[key].append(place)
    for number, key in enumerate(keys.tolist()):
        if places[number] == UNPAIRED and moved[key]:
            places[number] = moved[key].pop()
    return torch.tensor(places, dtype=torch.long)


def check_same_classes(old_labels: Tensor, new_labels: Tensor) -> None:
    """Refuse labels that sort the images in another way. The classes may have other numbers."""
    pairs = torch.stack([old_labels, new_labels]).unique(dim=1).shape[1]
    if not pairs == len(old_labels.unique()) == len(new_labels.unique()):
        raise InputError(
            f"The baseline was scored against other labels of these images. Use the data that it had, {GIVE_THE_MODEL}."
        )


def attacks_of(result: Evaluation) -> list[Described]:
    """List the attacks that it ran. Their columns come before those of its adversarial sets."""
    return [(own, column.budget) for own, column in zip(result.attacks, result.columns.values(), strict=False)]


def described(attacks: Iterable[Attack]) -> list[Described]:
    return [(attack.describe(), attack.budget) for attack in attacks]


def repeat_attacks(earlier: Evaluation, budgets: Sequence[Threat]) -> list[Attack]:
    """Plan the built-in attacks that it ran. A name in an artifact is anyone's, so it never loads a file."""
    attacks: dict[str, Attack] = {}
    for own, _ in attacks_of(earlier):
        if (method := METHODS.get(_method_name(own))) and not own.get("source"):
            defaults = method.defaults
            settings = {key: value for key, value in _settings(own).items() if defaults.get(key, value) != value}
            planned = plan_attacks([own["name"].partition("/")[0]], budgets, settings)
            attacks |= {f"{_identity(own)} {attack.budget!r}": attack for attack in planned}
    return list(attacks.values())


def check_same_attacks(old: Sequence[Described], new: Sequence[Described], budget: Threat) -> None:
    """Refuse attacks that would favour one model. The new one may meet more, if the baseline met a thorough one."""
    if not old:
        raise InputError(
            f"The baseline was not attacked. Give `attack` none to compare clean accuracy alone, {GIVE_THE_MODEL}."
        )
    theirs, ours = _at(old, budget), _at(new, budget)
    if budget not in [own for _, own in old] and (tried := [str(own) for _, own in old if own.bounded]):
        raise InputError(
            f"The baseline was attacked at {' and '.join(dict.fromkeys(tried))}, and not at {budget}. "
            f"Leave the budget out to take the baseline's, {GIVE_THE_MODEL}."
        )
    if missing := [name for identity, name in theirs.items() if identity not in ours]:
        raise InputError(
            f"The baseline met {', '.join(missing)}, which this model would not meet with the same settings. "
            f"Give the same attacks (built-in ones are followed if you name none), {GIVE_THE_MODEL}."
        )
    if (more := further_attacks(old, new, budget)) and not has_thorough(old, budget):
        raise InputError(
            f"The baseline met weaker attacks: {', '.join(theirs.values())}, but not {', '.join(more)}. "
            f"Evaluate it again with those, {GIVE_THE_MODEL}."
        )


def further_attacks(old: Sequence[Described], new: Sequence[Described], budget: Threat) -> list[str]:
    """Name the attacks at this budget that only `new` has."""
    theirs = _at(old, budget)
    return [name for identity, name in _at(new, budget).items() if identity not in theirs]


def has_thorough(attacks: Sequence[Described], budget: Threat) -> bool:
    methods = [METHODS.get(_method_name(own)) for own, at in attacks if at == budget and not own.get("source")]
    return any(method and method.thorough for method in methods)


def _at(attacks: Sequence[Described], budget: Threat) -> dict[str, str]:
    """Name the attacks that count at a budget, by their identity."""
    return {_identity(own): own["name"] for own, at in attacks if at == budget or not at.bounded}


def _identity(attack: Mapping[str, Any]) -> str:
    """Tell attacks apart by all that decides them. pgd-20 is pgd with 20 steps."""
    return repr((_method_name(attack), sorted(_settings(attack).items()), attack.get("target"), attack.get("source")))


def _method_name(attack: Mapping[str, Any]) -> str:
    return re.sub(r"-[0-9]+$", "", attack["name"].partition("/")[0])


def _settings(attack: Mapping[str, Any]) -> Mapping[str, Any]:
    return own if isinstance(own := attack.get("settings"), dict) else {}


def _pairs(keys: Tensor, rows: Tensor) -> Iterable[tuple[int, int]]:
    return zip(keys.tolist(), rows.tolist(), strict=True)
