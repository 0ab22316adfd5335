"""Writing a model as ONNX, with its normalisation inside."""

import contextlib
import io
import logging
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.export import Dim

from traso.errors import FailedError, first_line
from traso.models.building import unstated
from traso.models.classifier import ModelCard
from traso.models.formats.onnx_files import METADATA_KEY, Metadata, Session, parts_in
from traso.models.outputs import Logits, same_logits

_TOLERANCE, _AT_ONCE = 1e-3, 7


def as_onnx(model: Logits, card: ModelCard, images: Tensor) -> tuple[bytes, float]:
    """A graph from `pixels` in [0, 1] to `logits`, and how far onnxruntime's logits for the images are from torch's.

    Raises:
        FailedError: torch cannot export the model, or onnxruntime answers otherwise.
    """
    try:
        graph = _exported(model, images[:2])
    except torch.onnx.OnnxExporterError as error:
        raise FailedError(f"torch cannot write this model as ONNX: {first_line(error.__cause__ or error)}") from error
    # The exporter notes each node's source code, with the paths of the user's files.
    kinds: list[type[Any]] = [onnx.NodeProto, onnx.GraphProto, onnx.ValueInfoProto, onnx.TensorProto]
    for kind in kinds:
        for part in parts_in(graph, kind):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
    stated = tuple(name for name in ("mean", "std") if card.is_published or name not in unstated(card))
    facts = Metadata.model_validate({name: getattr(card, name) for name in Metadata.model_fields} | {"stated": stated})
    onnx.helper.set_model_props(graph, {METADATA_KEY: facts.model_dump_json()})
    session, difference = Session(content := graph.SerializeToString()), 0.0
    for batch in (images[:1], *images[1:].split(_AT_ONCE)):
        with torch.no_grad():
            found, expected = torch.from_numpy(session(batch)["logits"]), model(batch.clone())
        difference = max(difference, float((found - expected).nan_to_num().abs().max()))
        if not same_logits(found, expected, _TOLERANCE):
            raise FailedError(f"As ONNX the model answers otherwise, by {difference:.3g}, so nothing is written.")
    return content, difference


def _exported(model: Logits, images: Tensor) -> onnx.ModelProto:
    is_alone = model.reading.batches == "one"
    before = logging.root.manager.disable
    # It reports each of its stages and each of its library's warnings.
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                model, (images[:1] if is_alone else images,), input_names=["pixels"], output_names=["logits"],
                dynamic_shapes=None if is_alone else ({0: Dim.AUTO},), verbose=False,
            )  # fmt: skip
    finally:
        logging.disable(before)
    return program.model_proto  # type: ignore[union-attr]
