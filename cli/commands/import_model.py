"""`traso import-model`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.cli.step import Step

log = logging.getLogger(__name__)
_SPEC = "A built-in name such as resnet18, torchvision:NAME, timm:NAME, FILE.py:FACTORY, a model artifact, or -."
_WEIGHTS, _IMAGES = "Weights and classes", "Preprocessing"


def _option(metavar: str, help_text: str, panel: str) -> Any:
    return Option(metavar=metavar, help=help_text, rich_help_panel=panel)


@step_command("import-model", writes="model")
def import_model(
    step: "Step",
    spec: Annotated[str, Argument(help=_SPEC)],
    weights: Annotated[
        Path | None, _option("FILE", "A state dict, a Lightning checkpoint or a .safetensors file.", _WEIGHTS)
    ] = None,
    weights_key: Annotated[
        str | None, _option("KEY", "Which of several models in that file, such as ema.", _WEIGHTS)
    ] = None,
    checkpoint: Annotated[
        str | None, _option("NAME", "Of a trained model artifact: final, adv, sum, early or clean.", _WEIGHTS)
    ] = None,
    classes: Annotated[Path | None, _option("FILE", "The outputs' names: one a line, or JSON.", _WEIGHTS)] = None,
    mean: Annotated[str | None, _option("R,G,B", "Subtracted from pixels in [0, 1].", _IMAGES)] = None,
    std: Annotated[str | None, _option("R,G,B", "What they are then divided by.", _IMAGES)] = None,
    input_size: Annotated[str | None, _option("C,H,W", "The shape of one image.", _IMAGES)] = None,
    resize: Annotated[
        str | None, _option("N|H,W", "Files are scaled to this shorter side, or to both sides.", _IMAGES)
    ] = None,
    crop: Annotated[str | None, _option("N|H,W", "And then cut to this, from the centre.", _IMAGES)] = None,
    interpolation: Annotated[str | None, _option("NAME", "bilinear, bicubic, lanczos or nearest.", _IMAGES)] = None,
) -> Outcome:
    """Put a model and its preprocessing in the store.

    Example: traso import-model net.py:build --weights net.pt --mean 0.5 --std 0.25 --resize 256 --crop 224
    """
    import torch

    from traso.models.building import assemble, describe
    from traso.models.checkpoint_files import read_weights
    from traso.models.class_names import read_class_names
    from traso.models.classifier import Classifier, ModelCard
    from traso.models.outputs import Logits
    from traso.models.weights import load_weights
    from traso.store import model as stored
    from traso.store import trust

    given: dict[str, Any] = {"mean": tuple(options.numbers(mean)), "std": tuple(options.numbers(std))}
    given |= {"input_size": options.shape(input_size), "classes": read_class_names(classes) if classes else None}
    given = {key: value for key, value in (given | {"interpolation": interpolation}).items() if value}
    if weights_key and not weights:
        raise InputError("--weights-key picks from a file. Give one with --weights.")
    if crop and input_size:
        raise InputError("--input-size is the shape after the crop, so give that or --crop.")

    def told(card: ModelCard) -> ModelCard:
        return card.told(**given).reframed(options.sides(resize), options.sides(crop), sized=bool(input_size))

    state, seen = read_weights(weights, weights_key) if weights else None, None
    piped = [artifact for artifact in step.inputs.piped if artifact.kind == "model"]
    if (parent := piped[-1] if piped and spec == "-" else step.store.find(spec)) is not None:
        if parent.kind != "model":
            raise InputError(f"{spec} is of kind {parent.kind}, and no model.")
        network = stored.read_model(step.inputs.use(parent)).network
        load_weights(network, state or stored.read_weights(parent, checkpoint))
        model, seen = Classifier(network, told(stored.read_card(parent))), parent.keys("seen_keys")
        if (size := model.card.input_size) and size != stored.read_card(parent).input_size:
            # Refused now, if it cannot take them.
            Logits(model, torch.zeros(2, *size))
        # Whatever the original was trained on, this one was too.
        step.inherited = {kind: digests for kind, digests in parent.inputs.items() if kind == "dataset"}
    elif checkpoint:
        raise InputError("--checkpoint picks from a model that `traso train` wrote. For a file, use --weights.")
    else:
        card, source = describe(spec)
        model = assemble(told(card), source, state, step.seed)
        if source and not weights:
            log.info("No --weights were given, so the model has those that %s gives it.", card.architecture)
        if (weights or source) and (model.card.mean, model.card.std) == (ModelCard.mean, ModelCard.std):
            log.info("No --mean or --std was given, so the network gets raw pixels in [0, 1].")
        if source:
            trust.remember(source)
    card, parameters = model.card, sum(weight.numel() for weight in model.parameters())
    step.call(checkpoint or card.architecture)
    step.reserve(stored.stored_size(model))
    with step.output("model") as writer:
        stored.write_model(writer, card, model.state_dict(), seen)
    rows: list[list[object]] = [["architecture", card.architecture], ["parameters", f"{parameters:,}"]]
    rows += [[name, value] for name, value in (card.describe() | {"checkpoint": checkpoint}).items() if value]
    return Outcome({"parameters": parameters}, [Table("Model", ["", ""], rows)])
