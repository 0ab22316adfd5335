"""Loading weights into a network, whatever wrapped it when they were saved."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from traso.errors import InputError

log = logging.getLogger(__name__)
State = dict[str, Tensor]
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_OF_TRAINING = re.compile(r"\w*(criterion|loss|metric|acc|f1|auc|auroc|(class|pos)_weight)", re.IGNORECASE)


class NestedState(State):
    """A state dict, with the keys that lead to it in its file. A hint for --weights-key must begin with those."""

    def __init__(self, state: State, keys: Sequence[str]) -> None:
        super().__init__(state)
        self.parents = list(keys)


def without_wrappers(state: State) -> State:
    """Restore the names that the weights had before DataParallel or torch.compile."""
    return {_WRAPPERS.sub("", str(key)): value for key, value in state.items()}


def renamed_for(network: nn.Module, state: State) -> State:
    """Undo what DataParallel, torch.compile or a training module around the network did to the names."""
    own = {_WRAPPERS.sub("", key): key for key in network.state_dict()}
    state, parents = without_wrappers(state), state.parents if isinstance(state, NestedState) else []
    if own.keys().isdisjoint(state):
        state = _inner_part(state, set(own), parents)
    return {own.get(key, key): value for key, value in state.items()}


def load_weights(network: nn.Module, state: State) -> None:
    """Load all of the weights or none."""
    state, own = renamed_for(network, state), network.state_dict(keep_vars=True)
    # safetensors keeps one name of a weight that several layers share.
    shared = {id(own[key]): value for key, value in state.items() if key in own}
    state = {key: shared[id(value)] for key, value in own.items() if id(value) in shared} | state
    problems = {
        # Older checkpoints lack this counter, which inference does not use.
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in own if key in state and state[key].shape != own[key].shape],
    }
    if found := [f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in problems.items() if keys]:
        raise InputError(f"The weights do not fit this architecture: {'; '.join(found)}.")
    network.load_state_dict(own | state)


def _inner_part(state: State, names: set[str], parents: list[str]) -> State:
    """The weights under the prefix that most of the network's names have there, such as Lightning's `model.`."""
    cuts = ((key, dot.end()) for key in state for dot in re.finditer(r"\.", key))
    prefixes = Counter(key[:cut] for key, cut in cuts if key[cut:] in names)
    if not prefixes or 2 * max(prefixes.values()) <= len(names):
        return state
    ((prefix, _),) = prefixes.most_common(1)
    rest = [key for key in state if not key.startswith(prefix)]
    if parts := [key for key in rest if not _OF_TRAINING.match(key)]:
        raise InputError(
            f"The checkpoint has tensors outside {prefix[:-1]}, such as {parts[0]}. If those are a part of the model, "
            "give a Python file that builds all of it, or a normalisation as --mean and --std. "
            f"To leave them out, add --weights-key {shlex.quote('.'.join([*parents, prefix[:-1]]))}."
        )
    if rest:
        log.warning("The weights are those under %s. Left out: %s.", prefix[:-1], ", ".join(rest[:6]))
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
