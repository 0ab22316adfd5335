"""`traso import-model`."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.cli.output.terminal import Table
from traso.errors import InputError, blame_input

log = logging.getLogger(__name__)
_SPEC = (
    "A built-in name such as resnet18, hf:NAME, timm:NAME, torchvision:NAME, FILE.py:FACTORY, "
    "an ONNX, TorchScript or torch.export file, a model artifact, or -."
)
_ORDER = "How classes that are no names of the model stand for its outputs: index, text, natural, from-1 or background."
_WEIGHTS, _IMAGES = "Weights and classes", "Preprocessing"


@step_command("import-model", writes="model")
def command(
    step: Step,
    spec: Annotated[str, Argument(help=_SPEC)],
    name: options.ModelName = None,
    weights: Annotated[
        Path | None, option("A state dict, a Lightning checkpoint or a .safetensors file.", _WEIGHTS, "FILE")
    ] = None,
    weights_key: Annotated[
        str | None, option("Which of several models in that file, such as ema.", _WEIGHTS, "KEY")
    ] = None,
    checkpoint: Annotated[
        str | None, option("Of a trained model artifact: final, adv, sum, early or clean.", _WEIGHTS, "NAME")
    ] = None,
    classes: Annotated[
        str | None, option("The outputs' names: a file with one a line or JSON, or a list.", _WEIGHTS, "FILE|A,B,…")
    ] = None,
    class_order: Annotated[str | None, option(_ORDER, _WEIGHTS, "NAME")] = None,
    output: Annotated[
        str | None, option("Which part of what the network returns has the scores: 1, or a key.", _WEIGHTS, "PART")
    ] = None,
    mean: Annotated[str | None, option("Subtracted from pixels in [0, 1].", _IMAGES, "R,G,B")] = None,
    std: Annotated[str | None, option("What they are then divided by.", _IMAGES, "R,G,B")] = None,
    input_size: Annotated[str | None, option("The shape of one image.", _IMAGES, "C,H,W")] = None,
    resize: Annotated[
        str | None, option("Files are scaled to this shorter side, or to both sides.", _IMAGES, "N|H,W")
    ] = None,
    crop: Annotated[str | None, option("And then cut to this, from the centre.", _IMAGES, "N|H,W")] = None,
    interpolation: Annotated[str | None, option("bilinear, bicubic, lanczos or nearest.", _IMAGES, "NAME")] = None,
    bgr: Annotated[bool | None, option("It takes blue, green, red, as from OpenCV.", _IMAGES)] = None,
    exif: Annotated[bool | None, option("Files are turned upright by their tag, as by default.", _IMAGES)] = None,
    resize_all: Annotated[bool | None, option("Images of the crop's own size are resized too.", _IMAGES)] = None,
) -> Outcome:
    """Put a model and its preprocessing in the store.

    Example: traso import-model net.py:build --weights net.pt --mean 0.5 --std 0.25 --resize 256 --crop 224
    """
    from traso.cli.framework.model_import import save_model
    from traso.models.building import assemble, describe, with_stated
    from traso.models.checkpoint_files import read_weights
    from traso.models.classifier import Classifier, ModelCard
    from traso.models.examination import takes
    from traso.models.formats.table import load_into
    from traso.store.kinds import model as stored

    given: dict[str, Any] = {"mean": tuple(options.numbers(mean)), "std": tuple(options.numbers(std))}
    given |= {"input_size": options.shape(input_size), "classes": _class_names(classes), "interpolation": interpolation}
    given |= {"class_order": class_order, "output": output, "bgr": bgr, "exif": exif, "resize_all": resize_all}
    given = {key: value for key, value in given.items() if value not in (None, ())}
    if weights_key and not weights:
        raise InputError("--weights-key picks from a file. Give one with --weights.")
    if crop and input_size:
        raise InputError("--input-size is the shape after the crop, so give that or --crop.")

    def told(card: ModelCard) -> ModelCard:
        card = card.told(**given).reframed(options.sides(resize), options.sides(crop), sized=bool(input_size))
        sizes = {"resize": resize, "input_size": resize or crop}
        return with_stated(card, [*given, *(key for key, value in sizes.items() if value)])

    state, seen = read_weights(weights, weights_key) if weights else None, None
    piped = [artifact for artifact in step.inputs.piped if artifact.kind == "model"]
    if (parent := piped[-1] if piped and spec == "-" else step.store.find(spec)) is not None:
        if parent.kind != "model":
            raise InputError(f"{spec} is of kind {parent.kind}, and no model.")
        original, source = stored.read_model(step.inputs.use(parent), store=step.store.root), None
        if state or checkpoint:
            load_into(original.network, original.card, state or stored.read_weights(parent, checkpoint))
        name = name or parent.settings.get("name")
        card = replace(original.card, reading=None, is_published=False) if output or weights else original.card
        model, seen = Classifier(original.network, told(card)), parent.keys("seen_keys")
        # Whatever the original was trained on, this one was too.
        step.inherited = {kind: digests for kind, digests in parent.inputs.items() if kind == "dataset"}
    elif checkpoint:
        raise InputError("--checkpoint picks from a model that `traso train` wrote. For a file, use --weights.")
    else:
        card, source = describe(spec)
        model = assemble(told(card), source, state, step.seed)
        if source and not weights and model.state_dict():
            log.info("No --weights were given, so the model has those that %s gives it.", card.architecture)
        is_raw = (card.mean, card.std) == (ModelCard.mean, ModelCard.std) and "mean" not in card.stated
        if (weights or source or card.definition) and not (mean or std) and is_raw:
            log.info("No --mean or --std was given, so the network gets raw pixels in [0, 1].")
    # --resize and --crop say nothing of the channels.
    if (size := model.card.input_size) and not (input_size or card.input_size or takes(model, size)):
        grey = (1, *size[1:])
        model.card = replace(model.card, input_size=grey) if takes(model, grey) else model.card
    card, parameters = model.card, sum(weight.numel() for weight in model.parameters())
    step.name_run(name or checkpoint or card.architecture)
    step.reserve(stored.stored_size(model))
    save_model(model, source, partial(step.output, "model"), step.outputs, seen, name)
    rows: list[list[object]] = [["architecture", card.architecture], ["parameters", f"{parameters:,}"]]
    facts = card.describe() | {"checkpoint": checkpoint, "name": name}
    rows += [[key, value] for key, value in facts.items() if value]
    return Outcome({"parameters": parameters}, [Table("Model", ["", ""], rows)])


def _class_names(given: str | None) -> tuple[str, ...]:
    from traso.models.class_names import read_class_names

    if given is None:
        return ()
    if "," not in given or Path(given).exists():
        return read_class_names(Path(given))
    with blame_input("Cannot read --classes", "Give names with commas between them, or a JSON list."):
        return tuple(str(name).strip() for name in (json.loads(given) if given[0] == "[" else given.split(",")))
