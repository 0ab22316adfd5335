"""`traso import-model`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table
from traso.errors import InputError, blame_input

if TYPE_CHECKING:
    from traso.cli.step import Step

log = logging.getLogger(__name__)
_SPEC = "A built-in name such as resnet18, torchvision:NAME, timm:NAME, FILE.py:FACTORY, a model artifact, or -."


@step_command("import-model", writes="model")
def import_model(
    step: "Step",
    spec: Annotated[str, Argument(help=_SPEC)],
    weights: Annotated[Path | None, Option(metavar="FILE", help="A state dict or a .safetensors file.")] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from pixels in [0, 1].")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="What they are then divided by.")] = None,
    input_size: Annotated[str | None, Option(metavar="C,H,W", help="The shape of one image.")] = None,
    classes: Annotated[
        Path | None, Option(metavar="FILE", help="The outputs' names: one a line, or a JSON list.")
    ] = None,
    checkpoint: Annotated[
        str | None, Option(help="Of a trained model artifact: final, adv, sum, early or clean.")
    ] = None,
) -> Outcome:
    """Put a model and its preprocessing in the store.

    Example: traso import-model net.py:build --weights net.pt --mean 0.5 --std 0.25
    """
    from traso.models.building import assemble, describe
    from traso.models.classifier import Classifier, ModelCard
    from traso.models.weights import load_weights, read_weights
    from traso.store import model as stored
    from traso.store import trust

    given: dict[str, Any] = {"mean": tuple(options.numbers(mean)), "std": tuple(options.numbers(std))}
    given |= {"input_size": options.shape(input_size), "classes": _read_classes(classes) if classes else None}
    given = {key: value for key, value in given.items() if value}
    state, seen = read_weights(weights) if weights else None, None
    piped = [artifact for artifact in step.inputs.piped if artifact.kind == "model"]
    if (parent := piped[-1] if piped and spec == "-" else step.store.find(spec)) is not None:
        if parent.kind != "model":
            raise InputError(f"{spec} is of kind {parent.kind}, and no model.")
        network = stored.read_model(step.inputs.use(parent)).network
        load_weights(network, state or stored.read_weights(parent, checkpoint))
        model, seen = (Classifier(network, stored.read_card(parent).told(**given)), stored.read_seen_keys(parent))
    elif checkpoint:
        raise InputError("--checkpoint picks from a model that `traso train` wrote. For a file, use --weights.")
    else:
        card, source = describe(spec)
        model = assemble(card.told(**given), source, state, step.seed)
        if source and not weights:
            log.info("No --weights were given, so the model has those that %s gives it.", card.architecture)
        if (weights or source) and (model.card.mean, model.card.std) == (ModelCard.mean, ModelCard.std):
            log.info("No --mean or --std was given, so the network gets raw pixels in [0, 1].")
        if source:
            trust.remember(source)
    if parent is not None:
        # Whatever the original was trained on, this one was too.
        step.inherited = {kind: digests for kind, digests in parent.inputs.items() if kind == "dataset"}
    with step.output("model") as writer:
        stored.write_model(writer, model.card, model.state_dict(), seen)
    card, parameters = model.card, sum(weight.numel() for weight in model.parameters())
    rows: list[list[object]] = [["architecture", card.architecture], ["parameters", f"{parameters:,}"]]
    rows += [["input size", card.input_size or "that of the data"], ["checkpoint", checkpoint]]
    rows += [[name, ", ".join(f"{value:.4g}" for value in getattr(card, name))] for name in ("mean", "std")]
    return Outcome({"parameters": parameters}, [Table("Model", ["", ""], rows)])


def _read_classes(path: Path) -> tuple[str, ...]:
    with blame_input(f"Cannot read class names from {path}", "Expected UTF-8 text or a JSON list."):
        text = path.read_text(encoding="utf-8-sig")
        names = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
        if not isinstance(names, list):
            raise ValueError("it is no list")
        names = [name.strip() for name in names if name.strip()]
    if len(names) < 2:
        raise InputError(f"{path} names {len(names)} class(es). Put each of the model's outputs on a line of its own.")
    return tuple(names)
