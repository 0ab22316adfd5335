"""Programs from torch.export."""

import io
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from traso.data.dataset import Shape
from traso.errors import InputError, blame_input, silenced
from traso.models.copying import copy_model
from traso.models.formats.free_batch import OpenCat, OpenReshape, for_any_batch
from traso.torch_internals.layering import aten, with_layers

_RESHAPES = ("aten.view.default", "aten.reshape.default", "aten._unsafe_view.default")


def load_exported(content: bytes) -> fx.GraphModule:
    with blame_input("Cannot load the exported program"), silenced():
        return module_of(move_to_device_pass(torch.export.load(io.BytesIO(content)), "cpu"))


def module_of(program: ExportedProgram) -> fx.GraphModule:
    return program.module(check_guards=False)


def is_exported(module: object) -> bool:
    """Whether it came from a program's `module()`, which gives it an `eval` that raises."""
    return isinstance(module, fx.GraphModule) and "eval" in vars(module)


def exported_shape(module: fx.GraphModule) -> Shape | None:
    _, channels, height, width = _example(module).shape
    return (channels, height, width) if all(isinstance(side, int) for side in (channels, height, width)) else None


def exported_network(module: fx.GraphModule) -> nn.Module:
    """Copy a program's `module()` as an ordinary module, for batches of any size."""
    size, *shape = _example(module).shape
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        # Its checks would refuse every other size of batch, precision and device.
        if not (node.target == "_guards_fn" or str(node.target).startswith("aten._assert")):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    _name_outputs(graph, getattr(module, "_out_spec", None))
    _recompose(graph)
    network, shape = copy_model(fx.GraphModule(module, graph)).float().cpu(), [int(side) for side in shape]
    network = with_layers(network, torch.zeros(size if isinstance(size, int) else 2, *shape))
    return for_any_batch(network, partial(_opened, network), size, shape) if isinstance(size, int) else network


def _name_outputs(graph: fx.Graph, layout: Any) -> None:
    """Return a dict where the program did, so that its `logits` are known as such."""
    (end,) = graph.find_nodes(op="output")
    keys = getattr(layout, "context", None)
    if isinstance(keys, list) and len(keys) == len(end.args[0]):
        end.args = (dict(zip(keys, end.args[0], strict=True)),)


def _recompose(graph: fx.Graph) -> None:
    """Put back the BatchNorms and linear layers that run_decompositions() took apart."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        whole = node.args[0]
        if whole.target == aten._native_batch_norm_legit_no_training.default and list(whole.users) == [node]:
            node.target, node.args = aten.batch_norm.default, (*whole.args[:5], False, *whole.args[5:], True)
            graph.erase_node(whole)
    for node in graph.find_nodes(op="call_function", target=aten.addmm.default):
        bias, rows, turned = node.args
        is_turned = turned.target == aten.permute.default and turned.args[1] == [1, 0]
        if is_turned and len(turned.users) == 1 and not node.kwargs:
            node.target, node.args = aten.linear.default, (rows, turned.args[0], bias)
            graph.erase_node(turned)


def _example(module: fx.GraphModule) -> Tensor:
    inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if len(inputs) != 1 or not torch.is_tensor(inputs[0]) or inputs[0].ndim != 4:
        raise InputError("The exported program must take one input, of NCHW images. Export a module that does.")
    return inputs[0]


def _opened(network: fx.GraphModule) -> fx.GraphModule:
    for node in (network := copy_model(network)).graph.nodes:
        opened: nn.Module
        if str(node.target) in _RESHAPES:
            opened = OpenReshape(torch.reshape)
        elif str(node.target) == "aten.cat.default" and len(node.args) > 1:
            opened, node.args = OpenCat(node.args[1]), tuple(node.args[0])
        else:
            continue
        network.add_submodule(name := f"open_{node.name}", opened)
        node.op, node.target = "call_module", name
    network.recompile()
    return network
