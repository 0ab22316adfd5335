"""Checkpoints as people save them. Nothing in one is run."""

import logging
import pickle
import re
import shlex
import tempfile
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from traso.errors import InputError, blame_input, check_choice, first_line, is_disk_full, is_out_of_memory
from traso.models.file_formats import checkpoint_format, cut_off
from traso.models.pickle_protocols import rewrite_checkpoint
from traso.models.weights import NestedState, State, without_wrappers

log = logging.getLogger(__name__)
_NESTS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
_MAX_DEPTH = 8
_REMEDY = (
    "If you trust it, open it with `{}`, and save the weights alone, as torch.save(model.state_dict(), FILE) does."
)
# What training scripts keep beside the weights. Each is read as an empty stand-in, and none is imported.
_DICTS = """
    collections.defaultdict easydict.EasyDict lightning.fabric.utilities.data.AttributeDict
    lightning_fabric.utilities.data.AttributeDict pytorch_lightning.utilities.parsing.AttributeDict
"""
_OBJECTS = """
    argparse.Namespace types.SimpleNamespace datetime.datetime datetime.timedelta typing.Any
    builtins.dict builtins.list builtins.int builtins.long builtins.float builtins.str builtins.bool
    pathlib.PosixPath pathlib.WindowsPath pathlib._local.PosixPath pathlib._local.WindowsPath numpy.dtype numpy.ndarray
    numpy.core.multiarray.scalar numpy._core.multiarray.scalar
    numpy.core.multiarray._reconstruct numpy._core.multiarray._reconstruct
    numpy.core.numeric._frombuffer numpy._core.numeric._frombuffer
    omegaconf.dictconfig.DictConfig omegaconf.listconfig.ListConfig omegaconf.nodes.AnyNode
    omegaconf.base.Metadata omegaconf.base.ContainerMetadata
    pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint
    pytorch_lightning.callbacks.early_stopping.EarlyStopping
"""


def read_weights(path: Path, key: str | None = None) -> State:
    """A state dict or a safetensors file. `key` names a nested dict, or a prefix of the weights' names."""
    with blame_input(f"Cannot read {path}"):
        saved = _load(path)
    keys: list[str] = []
    while key:
        if _first_key(key, _parts(saved)) is None:
            saved = _unnested(saved, keys)
        parts = _parts(saved)
        keys.append(_first_key(key, parts) or check_choice(key.partition(".")[0], parts, f"key of {path.name}:"))
        saved, key = parts[keys[-1]], key[len(keys[-1]) + 1 :]
    saved = _unnested(saved, keys, path)
    if _is_state(saved):
        return NestedState({str(name): value for name, value in saved.items()}, keys)
    found = f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
    if ways := [[*keys, *own] for own in _state_keys(saved)]:
        raise _choice_needed(path, ways)
    if isinstance(saved, Mapping) and any(torch.is_tensor(value) for value in saved.values()):
        other = next(name for name, value in saved.items() if not torch.is_tensor(value))
        raise InputError(
            f"{path} has {other!r} among its weights, which is no tensor. If the model does without it, "
            "save them as {k: v for k, v in state.items() if torch.is_tensor(v)}."
        )
    raise InputError(
        f"{path} holds {found}, and no state dict of tensors. Save one with torch.save(model.state_dict(), FILE)."
    )


class _Ignored:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _IgnoredDict:
    def __new__(cls, *arguments: object) -> Any:
        # torch's reader fills no other kind of dict that also has attributes.
        return OrderedDict()


def _load(path: Path) -> Any:
    if (kind := checkpoint_format(path)) == "pickle":
        remedy = _REMEDY.format(f"pickle.load(open({str(path)!r}, 'rb'))")
        raise InputError(f"{path} was written by pickle, and not by torch.save, so it cannot be read safely. {remedy}")
    stand_ins: list[Any] = [(_Ignored, name) for name in _OBJECTS.split()]
    stand_ins += [(_IgnoredDict, name) for name in _DICTS.split()]
    try:
        if kind == "safetensors":
            return load_file(path)
        # As an open file, since torch would go by the ending of a name.
        with path.open("rb") as file, torch.serialization.safe_globals(stand_ins):
            return _unpickle(file, kind)
    except Exception as error:
        if is_out_of_memory(error) or is_disk_full(error):
            raise
        raise _explain(error, path, kind) from error


def _unpickle(file: IO[bytes], kind: str) -> Any:
    load = partial(torch.load, map_location="cpu", weights_only=True)
    with warnings.catch_warnings(action="ignore"):
        if kind == "zip":
            try:
                return load(file)
            except pickle.UnpicklingError as error:
                if "Unsupported operand" not in str(error):
                    raise
        with tempfile.TemporaryFile() as rewritten:
            file.seek(0)
            rewrite_checkpoint(file, rewritten, zipped=kind == "zip")
            rewritten.seek(0)
            return load(rewritten)


def _explain(error: Exception, path: Path, kind: str) -> InputError:
    said, name = str(error), repr(str(path))
    remedy = _REMEDY.format(f"torch.load({name}, weights_only=False)")
    if code := re.search(r"GLOBAL ([\w.]{1,200})", said):
        return InputError(
            f"{path} is not a whole checkpoint of plain tensors: loading it would run {code[1]}. {remedy}"
        )
    if kind == "legacy" and isinstance(error, EOFError):
        return cut_off(path)
    if isinstance(error, pickle.UnpicklingError):
        return InputError(f"{path} holds something other than tensors that cannot be read safely. {remedy}")
    return InputError(f"{path} is damaged: {first_line(error).rstrip('.')}. Download, copy or save it again.")


def _is_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and bool(saved) and all(torch.is_tensor(value) for value in saved.values())


def _state_keys(saved: Any, depth: int = _MAX_DEPTH) -> Iterator[list[str]]:
    """The way to each state dict."""
    if _is_state(saved):
        yield []
    # An optimiser's state has dicts of tensors too.
    elif depth and not (isinstance(saved, Mapping) and "param_groups" in saved):
        for name, inner in _nested(saved).items():
            yield from ([name, *rest] for rest in _state_keys(inner, depth - 1))


def _unnested(saved: Any, keys: list[str], path: Path | None = None) -> Any:
    """Go down to the state dict, and add the way to `keys`. With a `path`, say what that passes over."""
    for _ in range(_MAX_DEPTH):
        nested = _nested(saved)
        holders = [name for name, inner in nested.items() if next(_state_keys(inner), None) is not None]
        states = {name: nested[name] for name in holders if _is_state(nested[name])}
        candidates = list(states or holders)
        if not (nests := [name for name in _NESTS if name in holders] or (candidates if len(candidates) == 1 else [])):
            break
        saved = nested[nests[0]]
        if path:
            _check_others(path, keys, nests[0], states)
        keys.append(nests[0])
    return saved


def _check_others(path: Path, keys: list[str], chosen: str, states: Mapping[str, State]) -> None:
    """Refuse a file with other weights for the same layers, such as an average, which may be the published ones."""
    own = without_wrappers(states.get(chosen, {}))
    others = {name: without_wrappers(state) for name, state in states.items() if name != chosen}
    alike = [name for name, other in others.items() if other.keys() == own.keys()]
    if rivals := [name for name in alike if not all(torch.equal(others[name][key], own[key]) for key in own)]:
        raise _choice_needed(path, [[*keys, name] for name in (chosen, *rivals)])
    if rest := [name for name in others if name not in alike]:
        log.warning("The weights are those under %s of %s. Left out: %s.", chosen, path.name, ", ".join(rest[:6]))


def _choice_needed(path: Path, ways: list[list[str]]) -> InputError:
    options = " or ".join(f"--weights-key {shlex.quote('.'.join(keys))}" for keys in ways[:8])
    return InputError(f"{path} holds several sets of weights. Choose one, with {options}.")


def _nested(saved: Any) -> dict[str, Any]:
    items = saved.items() if isinstance(saved, Mapping) else enumerate(saved) if isinstance(saved, list | tuple) else ()
    return {str(name): inner for name, inner in items if isinstance(inner, Mapping | list | tuple)}


def _parts(saved: Any) -> dict[str, Any]:
    """What a key can name: a nested dict, or the weights under a first name, with its wrappers or without."""
    parts: dict[str, Any] = {}
    weights = {str(k): v for k, v in saved.items() if torch.is_tensor(v)} if isinstance(saved, Mapping) else {}
    for state in (weights, without_wrappers(weights)):
        own: dict[str, State] = {}
        for name, value in state.items():
            first, _, rest = name.partition(".")
            if rest:
                own.setdefault(first, {})[rest] = value
        parts = own | parts
    return parts | _nested(saved)


def _first_key(key: str, parts: Mapping[str, Any]) -> str | None:
    """The longest part that a key begins with. A part's name may have dots of its own."""
    return max((name for name in parts if f"{key}.".startswith(f"{name}.")), key=len, default=None)
