"""An ONNX model as a network: converted to torch for its gradients, if the conversion agrees with onnxruntime."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx
import onnx.inliner
import torch
from onnx2pytorch import ConvertModel
from onnx2pytorch.convert.operations import convert_operations, get_buffer_name
from torch import Tensor, nn

from traso.errors import InputError, first_line, is_out_of_memory, suppress_failure
from traso.models.copying import copy_model
from traso.models.formats.free_batch import OpenCat, OpenReshape, are_close, for_any_batch, same_scores
from traso.models.formats.onnx_files import Input, Session, parts_in
from traso.models.formats.onnx_floats import to_float32
from traso.models.opaque import Converted, Opaque
from traso.models.parts import parts_of, possible_scores
from traso.models.probe import probe_images, usual_shapes

# As a share of each score; and of their norm, for a graph whose rounding the conversion leaves out.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1
# These would pass on no gradient, or only that of a scale.
_ON_INTEGERS = ("QuantizeLinear", "QLinearConv", "QLinearMatMul")


class _StoppedError(Exception):
    """Says at which operator the conversion stopped."""


class _Graph(nn.Module):
    """A converted graph that takes NCHW images, and names its outputs as the file does."""

    def __init__(self, layers: ConvertModel, takes: Input, outputs: Sequence[str]) -> None:
        super().__init__()
        self.layers, self.takes, self.outputs = layers, takes, outputs

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        # torch warns at every pass of how the converter's Slice and Gather index.
        with warnings.catch_warnings(action="ignore"):
            found = self.layers(self.takes.arranged(images))
        named = dict(zip(self.outputs, found if isinstance(found, list) else [found], strict=True))
        return {name: part for name, part in named.items() if part.is_floating_point()}


def onnx_network(content: bytes, shape: Sequence[int] | None) -> Converted | Opaque:
    """The model with gradients, or else without them. `shape` is that of an image, if it is known."""
    (session := Session(content)).start()
    original = Opaque(session)
    shape = session.input.shape or shape or _usual_shape(original)
    # A resize says nothing of the channels.
    shape = [own or given for own, given in zip(session.input.image_sides, shape, strict=True)]
    images = probe_images(shape)[torch.arange(session.input.batch or 2) % 4]
    with warnings.catch_warnings(action="ignore"):
        expected = original(images)
        try:
            if original.source.gives_labels:
                raise _StoppedError("it gives only labels")
            graph = _checked_conversion(content, session.input, images, expected)
        except _StoppedError as error:
            original.why = str(error)
            return original
        if size := session.input.batch:
            return Converted(for_any_batch(graph, partial(_opened, graph), size, shape), original)
    return Converted(graph, original)


def _usual_shape(original: Opaque) -> Sequence[int]:
    for shape in usual_shapes():
        with suppress_failure():
            possible_scores(parts_of(original(probe_images(shape)[:2])), 2)
            return shape
    raise InputError("The ONNX model takes images of no usual size. Give its `input_size`.")


def _checked_conversion(content: bytes, takes: Input, images: Tensor, expected: Any) -> _Graph:
    model = onnx.load_from_string(content)
    outputs, (model, is_rounded) = [output.name for output in model.graph.output], _simplified(model)
    graph, started = _Graph(_convert(model), takes, outputs).eval(), list[str]()
    with ExitStack() as hooks:
        for name, layer in graph.layers.named_children():
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: started.append(name)))
        try:
            found = graph(images := images.clone().requires_grad_())
        except Exception as error:
            raise _stopped_at(started[-1].partition("_")[0] if started else "", error) from error
    try:
        torch.autograd.grad([part.sum() for part in found.values() if part.requires_grad] or images.sum(), images)
    except Exception as error:
        raise _stopped_at("", error) from error
    with suppress_failure():
        if same_scores(found, expected, len(images), _are_near if is_rounded else are_close):
            return graph
    if is_rounded:
        raise _StoppedError(f"in torch, without its rounding, its scores move by over {_ROUNDED_TOLERANCE:.0%}")
    operator = _first_to_differ(_simplified(onnx.load_from_string(content))[0], graph, images.detach())
    raise _StoppedError(f"in torch, {operator} answers otherwise than in onnxruntime")


def _are_near(scores: Tensor, reference: Tensor) -> bool:
    return bool((scores - reference).norm() <= _ROUNDED_TOLERANCE * reference.norm())


def _stopped_at(operator: str, error: Exception) -> _StoppedError:
    if is_out_of_memory(error):
        raise error
    what = f"its operator {operator}" if operator else "it"
    return _StoppedError(f"{what} cannot be converted to torch ({first_line(error).rstrip('.')})")


def _simplified(model: onnx.ModelProto) -> tuple[onnx.ModelProto, bool]:
    """The graph in one piece and in float32, with names that can be those of layers; and whether it used to round."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    try:
        is_rounded = to_float32(model)
    except Exception as error:
        raise _stopped_at("", error) from error
    names = {"": ""}

    def plain(name: str) -> str:
        return names.setdefault(name, str(len(names)))

    for node in parts_in(model, onnx.NodeProto):
        # The converter takes any other operator for the function of torch that has its name.
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            raise _StoppedError(f"its operator {node.domain}.{node.op_type} cannot be converted to torch")
        if node.op_type in _ON_INTEGERS:
            raise _StoppedError(f"its operator {node.op_type} gives integers")
        node.input[:], node.output[:] = list(map(plain, node.input)), list(map(plain, node.output))
    for graph in parts_in(model, onnx.GraphProto):
        for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            value.name = plain(value.name)
    return model, is_rounded


def _convert(model: onnx.ModelProto) -> ConvertModel:
    try:
        layers = ConvertModel(_copy_of(model))
    except Exception as error:
        raise _stopped_at(_first_unconverted(model), error) from error
    # It holds each weight three times: in its layer, in a buffer and in the graph.
    graph = layers.onnx_model.graph
    held = {output for output, name in layers.mapping.items() if type(getattr(layers, name)) in (nn.Conv2d, nn.Linear)}
    read = {name for node in parts_in(graph, onnx.NodeProto) if node.output[0] not in held for name in node.input}
    for name in {tensor.name for tensor in graph.initializer} - read:
        delattr(layers, get_buffer_name(name))
    graph.ClearField("initializer")
    layers.onnx_model = _copy_of(layers.onnx_model)
    return layers


def _copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    (copy := onnx.ModelProto()).CopyFrom(model)
    return copy


def _first_unconverted(model: onnx.ModelProto) -> str:
    """The operator after the last one that converts."""
    done, version = 0, next((own.version for own in model.opset_import if own.domain in ("", "ai.onnx")), 0)
    with suppress_failure():
        for _ in convert_operations(model.graph, version):
            done += 1
    return model.graph.node[done].op_type if done < len(model.graph.node) else ""


def _first_to_differ(model: onnx.ModelProto, graph: _Graph, images: Tensor) -> str:
    """Name the first operator whose result is not onnxruntime's."""
    with suppress_failure(), torch.no_grad():
        nodes = [node for node in graph.layers.onnx_model.graph.node if node.output[0] in graph.layers.mapping]
        graph.layers.output_names = [node.output[0] for node in nodes]
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in graph.layers.output_names)
        batch = graph.takes.arranged(images)
        expected = Session(model.SerializeToString()).run(batch.to(graph.takes.dtype).contiguous().numpy())
        for node, found in zip(nodes, graph.layers(batch), strict=True):
            own = torch.from_numpy(expected[node.output[0]]).double()
            if found.shape != own.shape or (found - own).norm() > _TOLERANCE * own.norm():
                return f"its operator {node.op_type}"
    return "it"


def _opened(graph: _Graph) -> _Graph:
    layers = (graph := copy_model(graph)).layers
    for node in layers.onnx_model.graph.node:
        layer = getattr(layers, name := layers.mapping[node.output[0]])
        if node.op_type == "Reshape":
            setattr(layers, name, OpenReshape(layer))
        elif node.op_type == "Concat":
            setattr(layers, name, OpenCat(layer.keywords["dim"]))
    return graph
