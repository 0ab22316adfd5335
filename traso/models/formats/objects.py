"""Whatever is given as a model in Python, as a module."""

from typing import Any

from torch import nn
from torch.export import ExportedProgram
from torch.jit import ScriptModule

from traso.errors import InputError
from traso.models.classifier import keep_seen_keys, seen_keys
from traso.models.copying import copy_model
from traso.models.formats.exported import exported_network, is_exported, module_of
from traso.models.formats.scripted import scripted_network
from traso.models.opaque import Opaque


def is_model(thing: object) -> bool:
    return callable(thing) and not isinstance(thing, type)


def as_network(model: Any) -> nn.Module:
    """A module as it is; a program as an ordinary module; and a function as a network without gradients."""
    if isinstance(model, ExportedProgram) or is_exported(model):
        return exported_network(model if is_exported(model) else module_of(model))
    if isinstance(model, ScriptModule):
        network = scripted_network(copy_model(model).cpu().eval(), None)
        keep_seen_keys(network, seen_keys(model))
        return network
    if not is_model(model):
        raise InputError(
            f"Expected a torch.nn.Module or a function of images, got a {type(model).__name__}. "
            "For a name or a file, use traso.load_model."
        )
    return model if isinstance(model, nn.Module) else Opaque(model)
