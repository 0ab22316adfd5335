"""Giving a graph of torch's operators its layers back, by which traso folds, measures, reads and trains a model."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from traso.errors import InputError

aten = torch.ops.aten
Arguments = dict[str, Any]


class TrainingModeError(InputError):
    """A program's BatchNorms use each batch's statistics, in place of those that they hold."""


def with_layers(module: fx.GraphModule, images: Tensor) -> fx.GraphModule:
    """Make a layer of each convolution, BatchNorm and product in the module, which must take these images."""
    if any(map(_learns_statistics, module.graph.nodes)):
        raise TrainingModeError("The model was saved in training mode. Call its eval(), and save it again.")
    with torch.no_grad():
        ShapeProp(module).propagate(images)
    for node in list((graph := module.graph).nodes):
        axes = len(getattr(node.meta.get("tensor_meta"), "shape", ()))
        node.meta = {}
        if node.op != "call_function" or node.target not in _LAYERS:
            continue
        given = _arguments(node)
        source, places = given.pop("input"), {name: own for name, own in given.items() if isinstance(own, fx.Node)}
        if not (owner := _owner(module, places)):
            continue
        tensors = {name: attrgetter(str(place.target))(module) for name, place in places.items()}
        with torch.device("meta"):
            layer = _LAYERS[node.target](given | tensors | {"axes": axes})
        if layer is not None:
            _take_tensors(layer, tensors)
            module.set_submodule(owner, layer)
            node.op, node.target, node.args, node.kwargs = "call_module", owner, (source,), {}
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    module.recompile()
    return module.eval()


def _arguments(node: fx.Node) -> Arguments:
    """All those of an operator's node, by name. Any other node has none."""
    declared = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _learns_statistics(node: fx.Node) -> bool:
    given = _arguments(node)
    return "batch_norm" in str(node.target) and given.get("training") is True and given.get("running_mean") is not None


def _owner(module: nn.Module, places: dict[str, fx.Node]) -> str | None:
    """The one submodule that holds an operator's tensors, under their usual names, and nothing else."""
    if any(place.op != "get_attr" or len(place.users) > 1 for place in places.values()):
        return None
    paths = {name: str(place.target).rpartition(".") for name, place in places.items()}
    owners = {owner for owner, _, _ in paths.values()}
    if len(owners) != 1 or any(name != path[2] for name, path in paths.items()) or not (owner := owners.pop()):
        return None
    holder = module.get_submodule(owner)
    held = {name for name, _ in (*holder.named_parameters(), *holder.named_buffers())} - {"num_batches_tracked"}
    return owner if type(holder) is nn.Module and held == places.keys() else None


def _take_tensors(layer: nn.Module, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        is_weight = name in ("weight", "bias")
        setattr(layer, name, nn.Parameter(tensor.detach()) if is_weight else tensor)
    if isinstance(layer, nn.BatchNorm2d):
        layer.num_batches_tracked = torch.tensor(0)


def _convolution(given: Arguments) -> nn.Module | None:
    weight, sizes = given["weight"], [given[name] for name in ("stride", "padding", "dilation")]
    if weight.ndim != 4 or given.get("transposed") or not all(isinstance(n, int) for own in sizes for n in own):
        return None
    stride, padding, dilation = ((own[0], own[-1]) for own in sizes)
    channels, has_bias = weight.shape[1] * given["groups"], given["bias"] is not None
    return nn.Conv2d(channels, len(weight), weight.shape[2:], stride, padding, dilation, given["groups"], has_bias)


def _linear(given: Arguments) -> nn.Module | None:
    weight = given["weight"]
    return nn.Linear(weight.shape[1], len(weight), given["bias"] is not None) if weight.ndim == 2 else None


def _batch_norm(given: Arguments) -> nn.Module | None:
    if given["axes"] != 4 or given["running_mean"] is None or (given["weight"] is None) != (given["bias"] is None):
        return None
    return nn.BatchNorm2d(len(given["running_mean"]), given["eps"], affine=given["weight"] is not None)


_LAYERS: dict[Any, Callable[[Arguments], nn.Module | None]] = {
    **dict.fromkeys((aten.conv2d.default, aten.convolution.default, aten._convolution.default), _convolution),
    aten.linear.default: _linear,
    aten.batch_norm.default: _batch_norm,
}
