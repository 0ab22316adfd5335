"""Writing a model as ONNX, with its normalisation inside."""

import contextlib
import io
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.export import Dim

from traso.errors import FailedError, first_line, is_out_of_memory, silenced
from traso.models.building import unstated
from traso.models.classifier import ModelCard
from traso.models.formats.onnx_files import METADATA_KEY, Metadata, Session, parts_in
from traso.models.opaque import with_originals
from traso.models.outputs import Logits, same_logits

_TOLERANCE, _AT_ONCE = 1e-3, 7
_NAMES: dict[str, Any] = {"input_names": ["pixels"], "output_names": ["logits"]}


def as_onnx(model: Logits, card: ModelCard, images: Tensor) -> tuple[bytes, float]:
    """A graph from `pixels` in [0, 1] to `logits`, and how far onnxruntime's logits for the images are from torch's.

    Raises:
        FailedError: torch cannot export the model, or onnxruntime answers otherwise.
    """
    failures, many = [], 1 if model.reading.batches == "one" else 2
    # Only a trace gets through a conversion from ONNX, and through a script that could not be rewritten.
    for export, count in dict.fromkeys([(_exported, many), (_traced, many), (_traced, 1)]):
        try:
            # It reports each of its stages and each of its library's warnings.
            with silenced(), contextlib.redirect_stderr(io.StringIO()):
                graph = export(model, images[:count])
            return (content := _with_facts(graph, card)), _difference(content, with_originals(model) or model, images)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failures.append(error)
    if differing := [error for error in failures if isinstance(error, FailedError)]:
        raise differing[0]
    reason = first_line(failures[0].__cause__ or failures[0])
    raise FailedError(f"torch cannot write this model as ONNX: {reason}") from failures[0]


def _with_facts(graph: onnx.ModelProto, card: ModelCard) -> bytes:
    # The exporter notes each node's source code, with the paths of the user's files.
    kinds: list[type[Any]] = [onnx.NodeProto, onnx.GraphProto, onnx.ValueInfoProto, onnx.TensorProto]
    for kind in kinds:
        for part in parts_in(graph, kind):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
    stated = tuple(name for name in ("mean", "std") if card.is_published or name not in unstated(card))
    facts = Metadata.model_validate({name: getattr(card, name) for name in Metadata.model_fields} | {"stated": stated})
    onnx.helper.set_model_props(graph, {METADATA_KEY: facts.model_dump_json()})
    return graph.SerializeToString()


@torch.no_grad()
def _difference(content: bytes, model: Logits, images: Tensor) -> float:
    session, difference = Session(content), 0.0
    for batch in (images[:1], *images[1:].split(_AT_ONCE)):
        found, expected = torch.from_numpy(session(batch)["logits"]), model(batch.clone())
        difference = max(difference, float((found - expected).nan_to_num().abs().max()))
        if not same_logits(found, expected, _TOLERANCE):
            raise FailedError(f"As ONNX the model answers otherwise, by {difference:.3g}, so nothing is written.")
    return difference


def _exported(model: Logits, images: Tensor) -> onnx.ModelProto:
    shapes = ({0: Dim.AUTO},) if len(images) > 1 else None
    program = torch.onnx.export(model, (images,), dynamic_shapes=shapes, verbose=False, **_NAMES)
    return program.model_proto  # type: ignore[union-attr]


def _traced(model: Logits, images: Tensor) -> onnx.ModelProto:
    file: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in ("pixels", "logits") if len(images) > 1}
    torch.onnx.export(model, (images.clone(),), file, dynamo=False, dynamic_axes=axes, **_NAMES)
    return onnx.load_from_string(file.getvalue())
