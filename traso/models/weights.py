"""Checkpoints as people save them."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from traso.errors import InputError

State = dict[str, Tensor]
_NESTS = ("state_dict", "model_state_dict", "model", "net", "network", "model_state", "weights")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def read_weights(path: Path) -> State:
    """Read a state dict or a safetensors file. Nothing in it is run."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        safe = path.suffix.lower() == ".safetensors"
        saved = load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{path} is not a whole checkpoint of plain tensors: it is cut off, another kind of file, or holds "
            "Python objects. Download it again, or save it with torch.save(model.state_dict(), FILE)."
        ) from error
    while isinstance(saved, Mapping) and (nests := [k for k in _NESTS if isinstance(saved.get(k), Mapping)]):
        saved = saved[nests[0]]
    if not isinstance(saved, Mapping) or not saved or not all(torch.is_tensor(v) for v in saved.values()):
        found = f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else type(saved).__name__
        raise InputError(f"{path} holds {found}, and no state dict. Save one with model.state_dict().")
    return {str(key): value for key, value in saved.items()}


def without_wrappers(state: State, network: nn.Module) -> State:
    """Rename what DataParallel and torch.compile renamed, on either side."""
    own = {_WRAPPERS.sub("", key): key for key in network.state_dict()}
    return {own.get(bare := _WRAPPERS.sub("", key), bare): value for key, value in state.items()}


def load_weights(network: nn.Module, state: State) -> None:
    """Load all of the weights or none."""
    state, own = without_wrappers(state, network), network.state_dict()
    problems = {
        # Older checkpoints lack this counter, which inference does not use.
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in own if key in state and state[key].shape != own[key].shape],
    }
    if found := [f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in problems.items() if keys]:
        raise InputError(f"The weights do not fit this architecture: {'; '.join(found)}.")
    network.load_state_dict(own | state)
