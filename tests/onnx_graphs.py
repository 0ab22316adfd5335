"""Small ONNX graphs, written node by node as other frameworks' exporters write them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def graph_of(nodes, weights, shape, kind=TensorProto.FLOAT, outputs=("scores",), domains=()):
    nodes = [helper.make_node(op, ins.split(), outs.split(), **more) for op, ins, outs, more in nodes]
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()]
    ends = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "net", [helper.make_tensor_value_info("x", kind, shape)], ends, tensors)
    opsets = [helper.make_opsetid("", 17), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def linear_graph(linear, batch="N", *, channels_last=False, in_bytes=False, end=(), **more):
    """The model of a `tests.models.Linear`, with any nodes at its `end`, which go from `z` to `scores`."""
    channels, height, width = linear.images.shape[1:]
    nodes = [("Cast", "x", "/cast.0", {"to": TensorProto.FLOAT}), ("Div", "/cast.0 range", "unit", {})]
    nodes += [("Transpose", "unit", "nchw", {"perm": [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]})]
    nodes += [("Sub", "nchw half", "centred", {}), ("Reshape", "centred rows", "flat", {})]
    nodes += [("Gemm", "flat fc.weight", "z", {"transB": 1}), *(end or [("Identity", "z", "scores", {})])]
    weights = {"range": np.float32(255 if in_bytes else 1), "half": np.float32(0.5), "fc.weight": linear.weight.numpy()}
    weights["rows"] = np.array([batch, -1] if isinstance(batch, int) else [-1, channels * height * width])
    shape = [batch, height, width, channels] if channels_last else [batch, channels, height, width]
    return graph_of(nodes, weights, shape, TensorProto.UINT8 if in_bytes else TensorProto.FLOAT, **more)
