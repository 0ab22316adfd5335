"""A quantised or half-precision graph as one in float32, which has gradients: it still saturates, but never rounds."""

from collections.abc import Iterator
from graphlib import TopologicalSorter

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node

from traso.models.formats.onnx_files import parts_in

# The converter needs the weights of these as initializers.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "InstanceNormalization")
_FOLDED = ("Constant", "Identity", "Cast", "Transpose", "Reshape", "Sub", "QuantizeLinear", "DequantizeLinear")
_OF_INTEGERS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def to_float32(model: onnx.ModelProto) -> bool:
    """Rewrite the graph in place, and say whether it used to round."""
    was_half, was_quantised = _widen(model), any(node.op_type.endswith("uantizeLinear") for node in model.graph.node)
    rewriting = _Rewriting(model)
    nodes = [new for node in _in_order(model.graph) for new in rewriting.unrounded(node)]
    needed, kept = {output.name for output in model.graph.output}, list[NodeProto]()
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            rewriting.fold_weights(node)
            needed.update(_read_by(node))
            kept.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(reversed(kept))
    return was_half or was_quantised


def _in_order(graph: onnx.GraphProto) -> list[NodeProto]:
    """Each node after those that it reads. onnxruntime takes any order, and its own converter to float16 leaves one."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    reads = {place: [makers[own] for own in _read_by(node) if own in makers] for place, node in enumerate(graph.node)}
    # The converter joins neighbours, such as a product and its bias.
    is_sorted = all(earlier < place for place, own in reads.items() for earlier in own)
    return [graph.node[place] for place in (reads if is_sorted else TopologicalSorter(reads).static_order())]


def _read_by(node: NodeProto) -> list[str]:
    return [name for inner in parts_in(node, NodeProto) for name in inner.input]


def _widen(model: onnx.ModelProto) -> bool:
    tensors = [tensor for tensor in parts_in(model, TensorProto) if tensor.data_type == TensorProto.FLOAT16]
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    casts = [own for own in parts_in(model, onnx.AttributeProto) if (own.name, own.i) == ("to", TensorProto.FLOAT16)]
    for cast in casts:
        cast.i = TensorProto.FLOAT
    for declared in parts_in(model, onnx.TypeProto.Tensor):
        if declared.elem_type == TensorProto.FLOAT16:
            declared.elem_type = TensorProto.FLOAT
    return bool(tensors or casts)


class _Rewriting:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self._tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers: dict[str, NodeProto] = {}  # of the values that do not depend on the images
        self._unrounded: set[str] = set()  # values that were integers, and now are the numbers that those stood for

    def unrounded(self, node: NodeProto) -> Iterator[NodeProto]:
        """The nodes that take this one's place."""
        for new in [node] if self._is_constant(node) else self._lowered(node):
            if self._is_constant(new):
                self._makers[new.output[0]] = new
            yield new

    def fold_weights(self, node: NodeProto) -> None:
        """Compute the weights of a layer, where other nodes make them."""
        for place, name in enumerate(node.input):
            if place and node.op_type in _LAYERS and name in self._makers:
                node.input[place] = self._constant(f"{name}_folded", self._value(name))

    def _lowered(self, node: NodeProto) -> Iterator[NodeProto]:
        kind, (first, *rest), output = node.op_type, list(node.input) or [""], node.output[0]
        if kind == "DynamicQuantizeLinear":
            yield make_node("Identity", [first], [output])
            for name, value in zip(node.output[1:], (1, 0), strict=True):
                self._constant(name, np.float32(value))
        elif kind == "QuantizeLinear" and all(self._is_known(name) for name in rest):
            # The limits are often all that is left of a ReLU.
            scale, zero = self._value(rest[0]), self._value(rest[1]) if any(rest[1:]) else np.uint8(0)
            kept = np.iinfo(zero.dtype)
            limits = [(end - zero.astype(np.float32)) * scale for end in (kept.min, kept.max)]
            self._unrounded.add(output)
            names = [self._constant(f"{output}_{n}", end) for n, end in enumerate([limits[0].min(), limits[1].max()])]
            yield make_node("Clip", [first, *names], [output])
        elif kind == "DequantizeLinear" and first in self._unrounded:
            yield make_node("Identity", [first], [output])
        elif kind in _OF_INTEGERS:
            factors = [f"{output}_{place}" for place in (0, 1)]
            for factor, name, point in zip(factors, node.input, [*node.input[2:], "", ""], strict=False):
                yield make_node("Cast", [name], [f"{factor}_float"], to=TensorProto.FLOAT)
                offset = self._value(point) if self._is_known(point) else np.zeros(())
                offset_name = self._constant(f"{factor}_zero", offset.astype(np.float32))
                yield make_node("Sub", [f"{factor}_float", offset_name], [factor])
            (layer := make_node(_OF_INTEGERS[kind], factors, [output])).attribute.extend(node.attribute)
            yield layer
        else:
            yield node

    def _is_known(self, name: str) -> bool:
        return name in self._tensors or name in self._makers

    def _is_constant(self, node: NodeProto) -> bool:
        return node.op_type in _FOLDED and all(self._is_known(name) for name in node.input if name)

    def _value(self, name: str) -> np.ndarray:
        if name in self._tensors:
            return numpy_helper.to_array(self._tensors[name])
        from onnx.reference import ReferenceEvaluator

        node = self._makers[name]
        # It has no quantisation of older opsets, which the newest includes.
        evaluator = ReferenceEvaluator(node, opsets={"": onnx.defs.onnx_opset_version()})
        (value,) = evaluator.run(None, {own: self._value(own) for own in node.input if own})
        return np.asarray(value)

    def _constant(self, name: str, value: np.ndarray | np.generic) -> str:
        if name not in self._tensors:
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
            self._tensors[name] = self._graph.initializer[-1]
        return name
