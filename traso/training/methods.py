"""The table of training methods. A method is a loss, an attack schedule, and its own settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from traso.errors import InputError, check_choice, look_up
from traso.functions import settings_of
from traso.search.rules import PAPER
from traso.training.losses import find_objective
from traso.training.optimizers import suitable_settings
from traso.training.recipe import SHARED_WITH_RIFT, Recipe

PRESETS = ("paper", "common")
_FINE_TUNING_SHARE = 0.1
_RIFT_EPOCHS = 10


@dataclass(frozen=True)
class TrainingMethod:
    loss: str
    attack_schedule: str = "fixed"
    own: dict[str, Any] = field(default_factory=dict)  # settings that belong together, used when there is no preset
    published: dict[str, Any] = field(default_factory=dict)  # those of the TRA²SO paper's run


def _authors(loss: str, epochs: int, schedule: str, **own: Any) -> TrainingMethod:
    return TrainingMethod(loss, own=own, published=own | {"epochs": epochs, "schedule": schedule})


_DEFAULT = {"optimizer": "muon", "weight_averaging": True, "label_smoothing": 0.1, "warm_up": 0.3}
# Its rate and schedule are those for `optimizer` sgd.
_DEFAULT |= {"augmentation_strength": None, "lr": 0.2, "schedule": "one-cycle"}
_FINE_TUNING: dict[str, Any] = {"optimizer": "muon", "batch_size": 64, "clean_phase": 0.1, "warm_up": 0.4}
# A trained model soon learns its new images by heart, so even a short run needs some.
_FINE_TUNING["augmentation_strength"] = 0.5
_DAJAT = {"lr": 0.2, "warm_up": 1.0, "awp": 0.005, "weight_averaging": True}
_PAPER_SEARCH = {"population": 30, "generations": 20, "probe_size": 200, "early_stop": True}
_AS_PUBLISHED = {"rules": PAPER, "balance": False, "augmentation": "shift"}
_AS_PUBLISHED |= {"any_checkpoint": True, "undo_collapse": False}
_N_FGSM = {"lr": 0.2, "schedule": "triangle"}
METHODS = {
    "traso": TrainingMethod("ce", "adaptive", _DEFAULT, {"epochs": 200, "schedule": "lr1", **_PAPER_SEARCH}),
    "standard": _authors("clean", 200, "lr2"),
    "pgd-at": _authors("ce", 200, "lr2"),
    "pgd-at-linear": TrainingMethod("ce", "linear", published={"epochs": 200, "schedule": "lr2"}),
    "trades": _authors("trades", 76, "trades", weight_decay=2e-4),
    "dajat": TrainingMethod("dajat", own=_DAJAT, published=_DAJAT | {"epochs": 110}),
    "mart": _authors("mart", 120, "mart", lr=0.01, weight_decay=3.5e-3),
    "fat": _authors("fat", 120, "fat", weight_decay=2e-4),
    "gairat": _authors("gairat", 120, "fat", weight_decay=2e-4),
    "mail": _authors("mail", 120, "mail", lr=0.01, weight_decay=3.5e-3),
    "rift": _authors("ce", 200, "lr2"),
    "n-fgsm": TrainingMethod("n-fgsm", own=_N_FGSM, published=_N_FGSM),
}


def setting_names(method: str, loss: str | Callable[..., Any] | None) -> list[str]:
    """The names of all that a user may set in a run of this method and loss."""
    objective = find_objective(look_up(method, METHODS, "training method").loss if loss is None else loss)
    fields = [key for key in Recipe.__dataclass_fields__ if key not in ("method", "budget", "other_threats")]
    return [*fields, "loss_settings", *settings_of(objective.function)]


def make_recipe(
    method: str, preset: str | None = None, *, fine_tuning: bool = False, model: nn.Module | None = None, **given: Any
) -> Recipe:
    """Fill in a recipe for a method. The preset "common" leaves out the method's own settings.

    `given` has fields of `Recipe` and settings of the loss, which win unless they are None. Its `loss` is a name or a
    function. Its `loss_settings`, a dict, go to the loss even where a field has the same name.
    The rates of AdamW and Muon follow the `model`, if it is given.
    """
    known = look_up(method, METHODS, "training method")
    given = {key: value for key, value in given.items() if value is not None}
    loss, of_loss = find_objective(given.get("loss", known.loss)), given.pop("loss_settings", {})
    of_loss = of_loss | {key: given.pop(key) for key in list(given) if key not in Recipe.__dataclass_fields__}
    settings: dict[str, Any] = {"method": method, "attack_schedule": known.attack_schedule}
    if preset is None:
        settings |= known.own
    elif check_choice(preset, PRESETS, "preset") == "paper":
        settings |= known.published | _AS_PUBLISHED
    if fine_tuning and preset != "paper" and method != "rift":
        settings |= _FINE_TUNING | {"warm_up": max(settings.get("warm_up", 0), _FINE_TUNING["warm_up"])}
    optimizer = given.get("optimizer", settings.get("optimizer"))
    if optimizer in ("adamw", "muon"):
        settings |= suitable_settings(optimizer, model, fine_tuning=fine_tuning)
    elif fine_tuning:
        settings["lr"] = _FINE_TUNING_SHARE * settings.get("lr", Recipe.lr)
    if "augmentation" in given:
        settings["augmentation_strength"] = 1.0
    if "warm_up" in given:
        settings["clean_phase"] = min(settings.get("clean_phase", 0), given["warm_up"] / 2)
    elif "clean_phase" in given:
        settings["warm_up"] = max(settings.get("warm_up", 0), given["clean_phase"])
    if "tolerance" in given:
        settings["early_stop"] = True
    settings |= given | {"loss": replace(loss, settings={**loss.settings, **of_loss})}
    if method == "rift" and fine_tuning:
        # The model that was given is the robust one, and RiFT is all that is left to do.
        if unused := [key for key in given if key not in ("epochs", *SHARED_WITH_RIFT)]:
            raise InputError(
                f"RiFT on a given model has a recipe of its own, and takes no `{unused[0]}`. Leave it out."
            )
        settings |= {"epochs": 0, "rift_epochs": given.get("epochs", _RIFT_EPOCHS)}
    elif method == "rift":
        settings["rift_epochs"] = min(_RIFT_EPOCHS, math.ceil(settings.get("epochs", Recipe.epochs) / 10))
    return Recipe(**settings)
