"""What `traso export` writes of a model."""

import json
import logging
from pathlib import Path

import torch
from safetensors.torch import save_file

from traso.cli.framework.frame import Outcome
from traso.cli.framework.step import Step
from traso.cli.output.terminal import Table
from traso.data.images import Images
from traso.disk import check_space
from traso.errors import InputError
from traso.models.classifier import ModelCard
from traso.models.examination import examine, examine_without_data
from traso.models.formats.table import form_of, require_libraries
from traso.models.opaque import opaque_part
from traso.models.pairing import framed_images
from traso.models.probe import probe_images
from traso.store.kinds.model import read_card, read_weights, stored_size

log = logging.getLogger(__name__)
_CHECKED_IMAGES = 32


def export_model(step: Step, out: Path, form: str) -> Outcome:
    return {"onnx": _export_onnx, "hf": _export_folder}.get(form, _export_weights)(step, out, form)


def _export_weights(step: Step, out: Path, form: str) -> Outcome:
    model = step.inputs.model_artifact
    weights, card = read_weights(model), read_card(model)
    if not weights:
        raise InputError(f"{card.architecture} has no weights of torch's to export.")
    check_space((out, sum(weight.nbytes for weight in weights.values())))
    facts = {"architecture": card.architecture, **card.describe()}
    with step.file(out) as draft:
        if form == "safetensors":
            save_file(weights, draft, {"format": "pt", **facts, "classes": json.dumps(card.classes)})
        else:
            with draft.open("wb") as file:
                torch.save(weights, file)
    if card.resize or card.bgr or (card.mean, card.std) != (ModelCard.mean, ModelCard.std):
        steps = [f"{key} {facts[key]}" for key in ("resize", "input size", "channels", "mean", "std") if key in facts]
        log.warning("These weights expect pixels in [0, 1], with %s.", "; ".join(steps))
    return Outcome({"tensors": len(weights)}, [Table("Weights", ["", ""], list(facts.items()))])


def _export_onnx(step: Step, out: Path, form: str) -> Outcome:
    require_libraries("onnx", "onnxscript")
    from traso.models.formats.onnx_export import as_onnx
    from traso.models.formats.onnx_files import Session

    if part := opaque_part(model := step.inputs.model):
        raise InputError(f"The model cannot be written as ONNX, since {part.why}.")
    check_space((out, stored_size(model)))
    images = _images_to_check(step)
    content, difference = as_onnx(examine(model, images), model.card, images.read())
    with step.file(out) as draft:
        draft.write_bytes(content)
    sides = "×".join(str(side or "N") for side in Session(content).input.sides)
    rows = [("input", f"pixels: float32 in [0, 1], {sides}"), ("output", "logits")]
    rows += [(key, value) for key, value in model.card.describe().items() if key in ("resize", "classes")]
    caption = f"On {len(images)} images, onnxruntime's logits are within {difference:.1g} of the model's."
    return Outcome({"n": len(images), "largest_difference": difference}, [Table("ONNX", ["", ""], rows, caption)])


def _export_folder(step: Step, out: Path, form: str) -> Outcome:
    if form_of(card := read_card(step.inputs.model_artifact)) != "hf":
        raise InputError(f"The format hf is for a model of transformers, and this is {card.architecture}. Use onnx.")
    model = step.inputs.model
    from traso.models.formats.huggingface import save_for_transformers

    check_space((out, stored_size(model)))
    with step.file(out) as draft:
        save_for_transformers(model, draft, examine(model, _images_to_check(step)).reading.classes)
    caption = "Load it with AutoModelForImageClassification.from_pretrained and AutoImageProcessor.from_pretrained."
    table = Table("Hugging Face model", ["", ""], list(card.describe().items()), caption)
    return Outcome({"tensors": len(model.state_dict())}, [table])


def _images_to_check(step: Step) -> Images:
    """The probe images, and some of the data's if there is any at hand."""
    inputs, card = step.inputs, step.inputs.model.card
    if inputs.has_dataset:
        pixels = framed_images(card, inputs.dataset).sample(_CHECKED_IMAGES, step.seed).read()
        return Images.of(torch.cat([pixels, probe_images(pixels.shape[1:])]))
    if shape := card.input_size or ((found := examine_without_data(inputs.model)) and found.probe.shape):
        return Images.of(probe_images(shape))
    raise InputError("The size of the model's images is not known. Give --data, or import it with --input-size.")
