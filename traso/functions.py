"""What attacks and losses have in common: each is a function, and its keyword parameters are its settings."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from traso.errors import InputError, blame_input


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, partial) else function


def name_of(own: Any) -> str:
    """The name of a function or a class, or of an instance's class."""
    own = unwrapped(own)
    return getattr(own, "__name__", type(own).__name__).strip("<>")


def signature_of(own: Callable[..., Any]) -> inspect.Signature:
    """The signature of a user's function or class, whose annotations may name what only a type checker imports."""
    return inspect.signature(own, annotation_format=Format.FORWARDREF)


def as_function(own: Any) -> Any:
    """Make a function of a class whose instances are called. The arguments of the class are its settings."""
    if not inspect.isclass(own):
        return own

    kind: Callable[..., Any] = own

    @wraps(own, updated=())
    def call(subject: Any, /, **settings: Any) -> Any:
        return kind(**settings)(subject)

    first = inspect.Parameter("subject", inspect.Parameter.POSITIONAL_ONLY)
    vars(call)["__signature__"] = inspect.Signature([first, *signature_of(own).parameters.values()])
    return call


def settings_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The keyword parameters after the first, with their defaults. A module's are those of its `forward`."""
    with blame_input(f"Expected a name or a function, and got {name_of(function)}"):
        parameters = list(signature_of(getattr(function, "forward", function)).parameters.values())
    return {p.name: p.default for p in parameters[1:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def check_type(owner: str, key: str, value: Any, default: Any) -> None:
    """Refuse a setting that is no Boolean or no number where its default is one."""
    if isinstance(default, bool):
        if not isinstance(value, bool):
            raise InputError(f"`{key}` of {owner} must be true or false; got {value!r}.")
    elif isinstance(default, int | float) and not is_number(value):
        raise InputError(f"`{key}` of {owner} must be a number; got {value!r}.")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
