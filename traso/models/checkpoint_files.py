"""Checkpoints as people save them. Nothing in one is run."""

import logging
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from traso.errors import InputError, check_choice
from traso.models.weights import State

log = logging.getLogger(__name__)
_NESTS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
_MAX_DEPTH = 8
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
    omegaconf.dictconfig.DictConfig omegaconf.listconfig.ListConfig omegaconf.nodes.AnyNode
    omegaconf.base.Metadata omegaconf.base.ContainerMetadata
    pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint
    pytorch_lightning.callbacks.early_stopping.EarlyStopping
"""


def read_weights(path: Path, key: str | None = None) -> State:
    """A state dict or a safetensors file. `key` names a nested dict, or a prefix of the weights' names."""
    saved = _load(path)
    for part in ([key] if key in _by_first_name(saved) else key.split(".")) if key else ():
        inner = _unnested(saved, path) if isinstance(saved, Mapping) and part not in saved else saved
        parts = _by_first_name(inner)
        saved = parts[check_choice(part, parts, f"key of {path.name}:")]
    saved = _unnested(saved, path)
    if not _is_state(saved):
        found = f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise InputError(
            f"{path} holds {found}, and no one state dict. Name it with --weights-key, or save model.state_dict()."
        )
    return {str(name): value for name, value in saved.items()}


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
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    stand_ins: list[Any] = [(_Ignored, name) for name in _OBJECTS.split()]
    stand_ins += [(_IgnoredDict, name) for name in _DICTS.split()]
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        code = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
        problem = f"loading it would run {code[1]}" if code else "it is cut off, or another kind of file"
        raise InputError(
            f"{path} is not a whole checkpoint of plain tensors: {problem}. "
            "Download it again, or save it with torch.save(model.state_dict(), FILE)."
        ) from error


def _is_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and bool(saved) and all(torch.is_tensor(value) for value in saved.values())


def _unnested(saved: Any, path: Path) -> Any:
    for _ in range(_MAX_DEPTH):
        if not isinstance(saved, Mapping):
            break
        states = [key for key, value in saved.items() if _is_state(value)]
        nests = [key for key in _NESTS if isinstance(saved.get(key), Mapping)] or (states if len(states) == 1 else [])
        if not nests:
            break
        if others := [str(key) for key in states if key != nests[0]]:
            log.warning("Using %s of %s. For %s, add --weights-key %s.", nests[0], path.name, others[0], others[0])
        saved = saved[nests[0]]
    return saved


def _by_first_name(saved: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for name, value in saved.items() if isinstance(saved, Mapping) else ():
        first, _, rest = str(name).partition(".")
        if isinstance(value, Mapping):
            parts[str(name)] = dict(value)
        elif rest:
            parts.setdefault(first, {})[rest] = value
    return parts
