"""The `model` artifact: weights and preprocessing, and for a trained model its other checkpoints and its history."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from traso.data.dataset import MAX_CLASSES
from traso.data.pixels import Array
from traso.errors import InputError, check_choice
from traso.models.building import build
from traso.models.classifier import Classifier, ModelCard, keep_seen_keys
from traso.models.examination import Examination
from traso.models.formats.table import PROGRAMS, form_of, load_into
from traso.models.weights import State
from traso.steps.train import Trained
from traso.store import trust
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each, require, under
from traso.store.hdf5.schema import Count, Digest, Number, Results, Schema, Shape
from traso.store.kinds.budgets import StoredBudget, StoredUnion, decode_budget, encode_budget
from traso.store.kinds.examinations import encode_examination, examination_in
from traso.training.recipe import Recipe


class _Card(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)
    architecture: str
    arguments: dict[str, Annotated[int, Field(ge=0, le=MAX_CLASSES)]]
    source: Digest | None
    mean: list[Number]
    std: list[Number]
    input_size: Shape | None
    resize: Count | None
    interpolation: str
    squash: bool = False
    classes: Annotated[list[str], Field(max_length=MAX_CLASSES)]
    budget: StoredBudget | StoredUnion | None
    head: str | None = None
    neighbours: dict[str, Digest] = {}
    pad: bool = False
    like_transformers: bool = False
    output: str | None = None
    bgr: bool | None = None
    exif: bool | None = None
    resize_all: bool | None = None
    class_order: str | None = None
    stated: list[str] = []


# Written only where they are set, so that a model without them has the digest that it always had.
_RARE = {name for name, field in _Card.model_fields.items() if not field.is_required()} - {"squash"}


class _Recipe(Schema):
    method: str
    min_clean_accuracy: Number | None = None


class _Settings(Schema):
    model: _Card
    recipe: _Recipe = _Recipe.model_construct()
    checkpoint: str = ""
    name: str = ""


class _Checkpoint(Results):
    epoch: Count


class _Results(Results):
    checkpoints: dict[str, _Checkpoint] = {}


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield "seen_keys", "?int _"
    yield "definition", "?byte _"
    if "recipe" in settings:
        needed = ("epoch", "train/loss", "val/clean_accuracy", "val/robust_accuracy")
        yield from each("number epochs", *(f"history/{name}" for name in needed), *under(arrays, "history"))
    for name in under(arrays, "features"):
        yield "features/labels", "int n"
        if name != "features/labels":
            require(name.removeprefix("features/").isdecimal(), name)
            yield name, "number n _"


def _metrics(artifact: Artifact, alone: bool) -> dict[str, Any]:
    """The scores of the chosen checkpoint."""
    if not (chosen := artifact.results.get("checkpoints", {}).get(artifact.settings.get("checkpoint"))):
        return artifact.numbers
    scores = {"checkpoint_epoch" if key == "epoch" else key: value for key, value in chosen.items()}
    return scores | {"epochs": len(read_history(artifact).get("epoch", ()))}


def is_trained(artifact: Artifact) -> bool:
    return "recipe" in artifact.settings


def stored_size(model: Classifier) -> int:
    return sum(4 * weight.numel() for weight in model.state_dict().values())


def write_model(
    writer: Writer, card: ModelCard, weights: State, examination: Examination | None, seen_keys: Tensor | None = None
) -> None:
    """Write a model. `seen_keys` are those of the images that it was trained and validated on."""
    facts, usual = asdict(card), ModelCard(card.architecture)
    del facts["reading"], facts["is_unexamined"], facts["location"]
    if definition := facts.pop("definition"):
        writer.put("definition", np.frombuffer(definition, np.uint8))
    writer.provenance["published"] = facts.pop("is_published")
    facts = {key: value for key, value in facts.items() if key not in _RARE or value != getattr(usual, key)}
    writer.settings["model"] = facts | {"budget": card.budget and encode_budget(card.budget)}
    # Not in the digest, since each processor rounds the probe's scores in its own way.
    writer.provenance["examination"] = examination and encode_examination(examination)
    writer.put_all("weights/", _storable(weights))
    if seen_keys is not None and len(seen_keys):
        writer.put("seen_keys", seen_keys)


def write_training(writer: Writer, training: Trained) -> None:
    checkpoints, history, chosen = training.checkpoints, training.history, training.checkpoint
    writer.settings["checkpoint"] = chosen
    writer.results["checkpoints"] = {name: {"epoch": c.epoch, **c.scores} for name, c in checkpoints.items()}
    for epoch, weights in {c.epoch: c.weights for c in checkpoints.values()}.items():
        if epoch != checkpoints[chosen].epoch:
            writer.put_all(f"checkpoints/{epoch}/", _storable(weights))
    writer.put_all("history/", {key: np.array([figures.get(key, 0) for figures in history]) for key in history[0]})
    writer.put_all("features/", training.features)


def read_history(artifact: Artifact) -> dict[str, Array]:
    """Read each figure by epoch. There are none for a model that was imported."""
    curves = artifact.group("history/") if is_trained(artifact) else {}
    return {name: values.numpy() for name, values in curves.items()}


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    return recipe.describe() | {"budget": encode_budget(recipe.budget)}


def read_card(artifact: Artifact) -> ModelCard:
    saved = artifact.settings["model"]
    saved = {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}
    return ModelCard(**saved | {"budget": saved["budget"] and decode_budget(saved["budget"])})  # type: ignore[arg-type]


def read_weights(artifact: Artifact, checkpoint: str | None = None) -> State:
    if checkpoint is not None:
        kept = artifact.results.get("checkpoints")
        if not kept:
            raise InputError(f"{artifact.name} has no other checkpoints. Give the model that `traso train` wrote.")
        if other := artifact.group(f"checkpoints/{kept[check_choice(checkpoint, kept, 'checkpoint')]['epoch']}/"):
            return other
    return artifact.group("weights/")


def read_model(artifact: Artifact, recall: trust.Recall | None = None, store: Path | None = None) -> Classifier:
    """Build the model from the first place at which it still answers as it did when it was examined.

    Code runs only if this user has named it, unless the caller vouches for it by a `recall` of its own.
    """
    # The weights first: reading them checks the digest, and with it the card.
    weights, card, needed = read_weights(artifact), read_card(artifact), needed_file(artifact)
    examination, errors = examination_in(artifact, store), []
    if "definition" in artifact.arrays:
        card = replace(card, definition=artifact.verify().tensor("definition").numpy().tobytes())
    if recall is None:
        trust.check_program(card)
    for source in (recall or trust.recall)(*needed) if needed else [None]:
        try:
            network = build(card, source)
            if form_of(card) in PROGRAMS:
                # It has all of its own. Which constants and unused weights are among them depends on its rewriting.
                load_into(network, card, {key: weights.get(key, own) for key, own in network.state_dict().items()})
            elif weights or form_of(card) != "onnx":
                load_into(network, card, weights)
        except InputError as error:
            errors.append(error)
            continue
        model = Classifier(network, replace(card, reading=examination.reading if examination else None))
        made = artifact.provenance
        model.card = replace(
            model.card, is_unexamined="examination" not in made, is_published=bool(made.get("published"))
        )
        if examination is None or examination.holds_for(model):
            keep_seen_keys(model, artifact.keys("seen_keys"))
            return model
        depends_on = f"A file or a setting that {needed[1]} reads" if needed else "The library that builds it"
        fix = f", or add --trust and the {needed[1]} of an unchanged copy" if needed else ""
        message = (
            f"{artifact.name} no longer answers as it did when it was stored. {depends_on} has changed. Put that "
            f"back{fix}. To take it as it now is, export its weights (traso export), and import those."
        )
        errors.append(InputError(message))
    raise errors[0]


def needed_file(artifact: Artifact) -> trust.Needed | None:
    card = read_card(artifact)
    return trust.needed(card.source, card.architecture, card.neighbours)


def _storable(weights: State) -> State:
    """Give a classifier's state the names that its network has for it, in float32. NumPy has no bfloat16."""
    return {
        key.removeprefix("network."): value.float() if value.is_floating_point() else value
        for key, value in weights.items()
    }


KIND = Kind(
    _layout,
    _Settings,
    _Results,
    outdated_by=(),
    adopted=True,
    summary=("name", "model.architecture", "recipe.method", "checkpoint", "seed"),
    metrics=_metrics,
    history=read_history,
    has_figures=is_trained,
)
