"""Harden an image classifier, attack it, measure its robustness, and detect the attacks that remain."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from traso.errors import InputError

if TYPE_CHECKING:
    from traso.api import attack, evaluate

__version__ = "0.2.0"
__all__ = ["InputError", "attack", "evaluate"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `traso --help` does not wait for torch.
    if name in __all__:
        return getattr(import_module("traso.api"), name)
    raise AttributeError(f"module 'traso' has no attribute {name!r}")
