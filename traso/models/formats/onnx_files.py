"""An ONNX file: what it says of its input, and its answers from onnxruntime."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError, Message
from pydantic import BaseModel
from torch import Tensor

from traso.data.dataset import Shape
from traso.errors import InputError, blame_input
from traso.models.file_formats import cut_off

METADATA_KEY = "traso"
_CHANNELS = (1, 3)
_MOST_BYTES = 2**31 - 1
_TYPES = {"float": torch.float32, "float16": torch.float16, "double": torch.float64, "uint8": torch.uint8}


class Metadata(BaseModel, strict=True):
    """The facts of a model's card that `export` writes into the file, and that an import takes back."""

    classes: tuple[str, ...] = ()
    class_order: str | None = None
    resize: int | None = None
    interpolation: str = "bilinear"
    squash: bool = False
    pad: bool = False
    exif: bool | None = None
    resize_all: bool | None = None
    like_transformers: bool = False
    stated: tuple[Literal["mean", "std"], ...] = ()  # those that are inside it, and so need no check


def read_onnx(path: Path) -> bytes:
    """The model in one piece, with any weights that lie in files beside it."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        raise cut_off(path, "model") from None
    # They come after the graph, so a file that ends early can lack them and still parse.
    if not model.opset_import:
        raise cut_off(path, "model")
    with blame_input(f"Cannot read the weights that {path} keeps in another file", "Put the whole of that beside it."):
        onnx.load_external_data_for_model(model, str(path.parent))
    if sum(len(tensor.raw_data) for tensor in parts_in(model, onnx.TensorProto)) > _MOST_BYTES:
        raise InputError(f"{path} has over 2 GB of weights, which is the limit for ONNX. Import the PyTorch model.")
    return model.SerializeToString(deterministic=True)


def parts_in[M: Message](message: Message, kind: type[M]) -> Iterator[M]:
    """Each part of that kind, however deep in subgraphs and functions."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type and (field.is_repeated or message.HasField(field.name)):
            held = getattr(message, field.name)
            for part in held if field.is_repeated else [held]:
                yield from parts_in(part, kind)


@dataclass(frozen=True)
class Input:
    """How a graph wants its images."""

    name: str
    sides: tuple[int | None, ...]  # None where it is free
    dtype: torch.dtype

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Input:
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [own for own in model.graph.input if own.name not in weights]
        if len(inputs) != 1:
            names = ", ".join(own.name for own in inputs)
            raise InputError(f"The ONNX model has {len(inputs)} inputs ({names}), and must take the images alone.")
        tensor = inputs[0].type.tensor_type
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        if kind not in _TYPES:
            raise InputError(f"The ONNX model takes values of type {kind}, and must take floats or bytes.")
        sides = tuple(side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim)
        return cls(inputs[0].name, sides or (None,) * 4, _TYPES[kind])

    @property
    def batch(self) -> int | None:
        return self.sides[0]

    @property
    def channels_last(self) -> bool:
        return len(self.sides) == 4 and self.sides[3] in _CHANNELS and self.sides[1] not in _CHANNELS

    @property
    def image_sides(self) -> tuple[int | None, ...]:
        """Channels, height and width. An input of three axes is grey, and one of two is flattened."""
        if len(self.sides) != 4:
            return (1, *self.sides[1:]) if len(self.sides) == 3 else (None,) * 3
        return (self.sides[3], *self.sides[1:3]) if self.channels_last else self.sides[1:]

    @property
    def shape(self) -> Shape | None:
        channels, height, width = self.image_sides
        return (channels, height, width) if channels and height and width else None

    def arranged(self, images: Tensor) -> Tensor:
        """Lay NCHW images out for the graph. They stay floats, whose gradient passes the rounding to bytes."""
        if self.dtype == torch.uint8:
            images = images * 255
            images = images.detach().round().clamp(0, 255) + (images - images.detach())
        if self.channels_last:
            return images.permute(0, 2, 3, 1)
        return images.flatten(1) if len(self.sides) == 2 else images.squeeze(1) if len(self.sides) == 3 else images


class Session:
    """Gives onnxruntime's outputs, by name, for NCHW images in a batch of any size."""

    def __init__(self, content: bytes) -> None:
        self._content, model = content, onnx.load_from_string(content)
        if any(tensor.data_location == tensor.EXTERNAL for tensor in parts_in(model, onnx.TensorProto)):
            raise InputError("The ONNX model names other files, which are not read. Import the file itself.")
        self.input = Input.of(model)
        # It scales by the extremes of its whole batch, and an image's verdict must be its own.
        is_dynamic = any(node.op_type.startswith("DynamicQuantize") for node in parts_in(model, onnx.NodeProto))
        self._batch = self.input.batch or int(is_dynamic)

    def __call__(self, images: Tensor) -> dict[str, np.ndarray]:
        arrays, size = self.input.arranged(images).to(self.input.dtype).numpy(), self._batch or len(images)
        filled = arrays[np.minimum(np.arange(len(arrays) + -len(arrays) % size), len(arrays) - 1)]
        outputs = [self.run(batch) for batch in np.split(filled, len(filled) // size)]

        def rows(output: np.ndarray) -> np.ndarray:
            # A graph for one image may leave the batch's axis out.
            return output if output.shape[:1] == (size,) else output[None]

        return {name: np.concatenate([rows(own[name]) for own in outputs])[: len(arrays)] for name in outputs[0]}

    def run(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Each output that is a tensor, for one batch as the graph takes it."""
        found = zip(self._session.get_outputs(), self._session.run(None, {self.input.name: batch}), strict=True)
        return {output.name: value for output, value in found if isinstance(value, np.ndarray)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}

    def start(self) -> None:
        """Have onnxruntime load the model now, so that one which it refuses is refused at once."""
        _ = self._session

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Its idle threads would take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with blame_input("onnxruntime cannot load the model"):
            return onnxruntime.InferenceSession(self._content, options, providers=["CPUExecutionProvider"])


def onnx_facts(content: bytes) -> dict[str, Any]:
    """What the file says of the model's card."""
    model = onnx.load_from_string(content)
    facts = {"input_size": Input.of(model).shape}
    if not (written := [entry.value for entry in model.metadata_props if entry.key == METADATA_KEY]):
        return facts
    with blame_input(f"The ONNX model's metadata under {METADATA_KEY!r} is not valid"):
        return facts | dict(Metadata.model_validate_json(written[0]))
