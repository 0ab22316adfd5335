"""Copies of a user's model, so that the original comes back as it went in."""

import copy
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from traso.errors import InputError, blame_input

_HOLDERS = (FunctionType, MethodType, partial, dict, list, tuple)


def copy_model[M: nn.Module](model: M) -> M:
    """A deep copy, in which functions such as `lambda x: self.conv(x)` mean the copy's own layers."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"Expected a torch.nn.Module, got a {type(model).__name__}. "
            "Put the call in the forward() of a module that has the network as an attribute."
        )
    # What torch.compile returns is a wrapper, which hooks and copies break.
    model = getattr(model, "_orig_mod", model)
    # deepcopy refuses computed tensors, which weight_norm, pruning and saved features leave on a module.
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for held in vars(module).values()
        for value in (_members(held).values() if isinstance(held, dict | list | tuple) else [held])
        if torch.is_tensor(value) and not value.is_leaf
    }
    with blame_input("Cannot copy the model"):
        copied = copy.deepcopy(model, copies)
    for name, module in reversed(list(copied.named_modules())):
        if hasattr(module, "_orig_mod"):
            copied.set_submodule(name, module.get_submodule("_orig_mod"))
    # deepcopy shares functions, and with them whatever they close over.
    done: dict[int, Any] = {}
    for members in [vars(own) for own in copies.values() if isinstance(getattr(own, "__dict__", None), dict)]:
        for key, value in members.items():
            if isinstance(value, _HOLDERS) and value and key not in ("_modules", "_parameters", "_buffers"):
                members[key] = _rebound(value, copies, done)
    # TorchScript copies a weight by an operation, whose result is no leaf.
    for weight in copied.parameters():
        if not weight.is_leaf:
            weight.detach_().requires_grad_()
    return copied


def _rebound(value: Any, copies: dict[int, Any], done: dict[int, Any]) -> Any:
    """`value` with every reference to a part of the model turned to its copy; itself, if it has none."""
    if id(value) in copies and isinstance(value, nn.Module | torch.Tensor | dict | list):
        return copies[id(value)]
    if not isinstance(value, _HOLDERS):
        return value
    if id(value) not in done:
        # A function may refer to itself. Holding the value keeps its id its own.
        done[id(value)], members = (value, value), _members(value)
        new = {key: _rebound(member, copies, done) for key, member in members.items()}
        if any(new[key] is not member for key, member in members.items()):
            done[id(value)] = (value, _rebuilt(value, new))
    return done[id(value)][1]


def _rebuilt(value: Any, new: dict[Any, Any]) -> Any:
    if isinstance(value, FunctionType):
        cells = tuple(CellType(new[n]) if n in new else cell for n, cell in enumerate(value.__closure__ or ()))
        function = FunctionType(value.__code__, value.__globals__, value.__name__, new["defaults"], cells)
        function.__kwdefaults__, function.__dict__ = new["keywords"], dict(value.__dict__)
        return function
    if isinstance(value, MethodType):
        return MethodType(new["function"], new["self"])
    if isinstance(value, partial):
        return partial(new["function"], *new["arguments"], **new["keywords"])
    if isinstance(value, dict):
        (mapping := copy.copy(value)).update(new)
        return mapping
    return type(value)(new.values())


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, FunctionType):
        members: dict[Any, Any] = {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
        for place, cell in enumerate(value.__closure__ or ()):
            # A cell is empty until its variable has been assigned.
            with suppress(ValueError):
                members[place] = cell.cell_contents
        return members
    if isinstance(value, MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    return value if isinstance(value, dict) else dict(enumerate(value)) if type(value) in (list, tuple) else {}
