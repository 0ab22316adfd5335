"""Reading TorchScript, which torch no longer does in public, and rewriting it as a graph that Python runs."""

import io
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.jit import _serialization

_PLAIN: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::Uninitialized": lambda: None,
    # A trace keeps each size in a tensor.
    **dict.fromkeys(("prim::NumToTensor", "prim::unchecked_cast", "aten::Int"), lambda value: value),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
}
_OF_SIZES = {"aten::mul": operator.mul, "aten::add": operator.add, "aten::floor_divide": operator.floordiv}


def load_torchscript(content: bytes) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):
        return _serialization.load(io.BytesIO(content), map_location="cpu").eval()


def unscripted(script: Any) -> fx.GraphModule:
    """A module that shares the script's tensors, and calls its operators. Raises at a loop or a real branch."""
    root, graph = nn.Module(), fx.Graph()
    for path, part in script.named_modules():
        holder = root if not path else nn.Module()
        if path:
            root.set_submodule(path, holder)
        for name, weight in part.named_parameters(recurse=False):
            holder.register_parameter(name, nn.Parameter(weight.detach()))
        for name, buffer in part.named_buffers(recurse=False):
            holder.register_buffer(name, buffer)
    source = script.inlined_graph
    this, images = source.inputs()
    values = {this: _Part(script, ""), images: graph.placeholder("images")}
    (result,) = _Translation(root, graph, values).of_block(source)
    graph.output(result)
    # Such as the conditions of its checks.
    (module := fx.GraphModule(root, graph)).graph.eliminate_dead_code()
    module.recompile()
    return module


class _Part:
    def __init__(self, module: Any, path: str) -> None:
        self.module, self.path = module, path


class _Translation:
    """Computes all that does not depend on the images, and adds a node for the rest."""

    def __init__(self, root: nn.Module, graph: fx.Graph, values: dict[Any, Any]) -> None:
        self._root, self._graph, self._values = root, graph, values
        self._sizes: set[fx.Node] = set()

    def of_block(self, block: Any) -> list[Any]:
        for node in block.nodes():
            outputs = list(node.outputs())
            found = self._of_node(node, [self._values[value] for value in node.inputs()])
            self._values.update(zip(outputs, found, strict=False))
        return [self._values[value] for value in block.outputs()]

    def _of_node(self, node: Any, inputs: list[Any]) -> list[Any]:
        kind, count = node.kind(), node.outputsSize()
        if kind == "prim::Constant":
            value = node.output().toIValue()
            return [self._constant(value) if torch.is_tensor(value) else value]
        if kind == "prim::GetAttr":
            return [self._attribute(inputs[0], node.s("name"))]
        if kind == "prim::If":
            return self.of_block(self._branch(node, inputs[0]))
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return [self._call(operator.getitem, inputs[0], place) for place in range(count)]
        if kind == "aten::__getitem__":
            return [self._call(operator.getitem, *inputs)]
        if kind in _PLAIN:
            return [_PLAIN[kind](*inputs)]
        found = self._of_operator(node, inputs)
        return [found] if count < 2 else [self._call(operator.getitem, found, place) for place in range(count)]

    def _of_operator(self, node: Any, inputs: list[Any]) -> Any:
        schema = torch._C.parse_schema(node.schema())
        if schema.name in _OF_SIZES and inputs[0] in self._sizes:
            self._sizes.add(size := self._call(_OF_SIZES[schema.name], *inputs[:2]))
            return size
        space, _, name = schema.name.partition("::")
        function = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
        pairs = list(zip(schema.arguments, inputs, strict=True))
        named = {argument.name: value for argument, value in pairs if argument.kwarg_only}
        found = self._call(function, *(value for argument, value in pairs if not argument.kwarg_only), **named)
        if schema.name == "aten::size":
            self._sizes.add(found)
        return found

    def _call(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        nodes: list[fx.Node] = []
        fx.map_arg((arguments, named), nodes.append)
        is_known = not nodes or (function is operator.getitem and not isinstance(arguments[0], fx.Node))
        if not is_known:
            return self._graph.call_function(function, arguments, named)
        return self._constant(found) if torch.is_tensor(found := function(*arguments, **named)) else found

    def _branch(self, node: Any, condition: Any) -> Any:
        blocks = list(node.blocks())
        if isinstance(condition, bool):
            return blocks[not condition]
        # A check of the input has one branch that only raises.
        (taken,) = (block for block in blocks if all(own.kind() != "prim::RaiseException" for own in block.nodes()))
        return taken

    def _attribute(self, part: _Part, name: str) -> Any:
        value, path = getattr(part.module, name), f"{part.path}.{name}".lstrip(".")
        if isinstance(value, nn.Module):
            return _Part(value, path)
        if not torch.is_tensor(value):
            return value
        is_state = hasattr(self._root.get_submodule(part.path), name)
        return self._graph.get_attr(path) if is_state else self._constant(value)

    def _constant(self, tensor: torch.Tensor) -> Any:
        if tensor.ndim == 0:
            return tensor.item()
        self._root.register_buffer(name := f"constant_{len(self._graph.nodes)}", tensor)
        return self._graph.get_attr(name)
