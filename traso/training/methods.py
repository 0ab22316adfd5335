"""The table of training methods. A method is a loss, an attack schedule, and its authors' settings."""

from dataclasses import dataclass, field
from typing import Any

from traso.errors import check_choice, look_up
from traso.training.recipe import Recipe

PRESETS = ("paper", "common")
_FINE_TUNING_SHARE = 0.1


@dataclass(frozen=True)
class Method:
    loss: str
    attack_schedule: str = "fixed"
    own: dict[str, Any] = field(default_factory=dict)  # its authors' optimiser settings, which belong together
    published: dict[str, Any] = field(default_factory=dict)  # what the TRA²SO paper's run adds to them


_MART = {"lr": 0.01, "weight_decay": 3.5e-3}
_PAPER_SEARCH = {"population": 30, "generations": 20, "probe_size": 200}
METHODS = {
    "traso": Method("ce", "adaptive", published={"epochs": 200, "schedule": "lr1", **_PAPER_SEARCH}),
    "standard": Method("clean", published={"epochs": 200, "schedule": "lr2"}),
    "pgd-at": Method("ce", published={"epochs": 200, "schedule": "lr2"}),
    "pgd-at-linear": Method("ce", "linear", published={"epochs": 200, "schedule": "lr2"}),
    "trades": Method("trades", own={"weight_decay": 2e-4}, published={"epochs": 76, "schedule": "trades"}),
    "mart": Method("mart", own=_MART, published={"epochs": 120, "schedule": "mart"}),
    "fat": Method("fat", own={"weight_decay": 2e-4}, published={"epochs": 120, "schedule": "fat"}),
    "gairat": Method("gairat", own={"weight_decay": 2e-4}, published={"epochs": 120, "schedule": "fat"}),
    "mail": Method("mail", own=_MART, published={"epochs": 120, "schedule": "mart"}),
    "n-fgsm": Method("n-fgsm", own={"lr": 0.2, "schedule": "triangle"}),
}


def make_recipe(method: str, preset: str | None = None, *, fine_tuning: bool = False, **given: Any) -> Recipe:
    """What is `given` wins, unless it is None. The preset "common" leaves out each method's own settings."""
    known = look_up(method, METHODS, "training method")
    settings: dict[str, Any] = {"method": method, "loss": known.loss, "attack_schedule": known.attack_schedule}
    if preset is None or check_choice(preset, PRESETS, "preset") == "paper":
        settings |= known.own | (known.published if preset else {})
    if fine_tuning:
        settings["lr"] = _FINE_TUNING_SHARE * settings.get("lr", Recipe.lr)
    return Recipe(**settings | {key: value for key, value in given.items() if value is not None})
