"""Image classifiers of transformers, from the Hub or a `save_pretrained` folder. None of their code is run."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification
from transformers.utils import cached_file

from traso.disk import home_path
from traso.errors import InputError, blame_input, suppress_failure
from traso.models.classifier import Classifier, ModelCard
from traso.models.file_formats import checkpoint_format
from traso.models.formats.processors import processor_for, with_processor
from traso.models.weights import State

log = logging.getLogger(__name__)
# These would have transformers fetch or read something else. So may any key that begins with an underscore.
_NOT_KEPT = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config", "transformers_version")


def describe_hub_model(name: str) -> ModelCard:
    """The card of a model on the Hub or in a folder, from its configuration and its processor."""
    is_folder = (folder := home_path(name)).is_dir()
    if is_folder and not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give the folder that the model's save_pretrained() wrote.")
    place = str(folder) if is_folder else name
    with _quietly(), blame_input(f"Cannot read hf:{name}"):
        settings = transformers.PretrainedConfig.get_config_dict(place)[0]
        config = _config_of(settings)
        names = tuple(config.id2label[label] for label in range(config.num_labels))
        card = ModelCard(
            f"hf:{folder.resolve().name if is_folder else name}", classes=() if names[0] == "LABEL_0" else names,
            definition=json.dumps(_harmless(settings), sort_keys=True).encode(), location=place,
        )  # fmt: skip
        channels = getattr(config, "num_channels", 3)
        if cached_file(place, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False):
            processor = AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
            return with_processor(card, processor, grey=channels == 1)
    log.warning("%s has no preprocessor_config.json, so give its `mean`, `std` and `resize`, if it has any.", name)
    side = getattr(config, "image_size", None)
    size = (channels, side, side) if isinstance(side, int) else None
    return replace(card, input_size=size, like_transformers=True)


def hub_network(card: ModelCard, *, pretrained: bool) -> nn.Module:
    """The network of a card, with its published weights or with random ones."""
    with _quietly():
        config = _config_of(json.loads(card.definition or b"{}"))
        config.num_channels = card.arguments.get("in_chans", getattr(config, "num_channels", 3))
        if (labels := card.arguments.get("num_classes", config.num_labels)) != config.num_labels:
            config.num_labels = labels
        if "height" in card.arguments and hasattr(config, "image_size"):
            height, width = card.arguments["height"], card.arguments["width"]
            config.image_size = height if height == width else (height, width)
        if not pretrained:
            return AutoModelForImageClassification.from_config(config, dtype=torch.float32, trust_remote_code=False)
        if (folder := Path(card.location)).is_dir():
            for weights in [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]:
                checkpoint_format(weights)
        network, found = AutoModelForImageClassification.from_pretrained(
            card.location, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    missing = sorted(found["missing_keys"])
    if inner := [key for key in missing if key.startswith(f"{network.base_model_prefix}.")]:
        raise InputError(f"The weights of {card.architecture} do not fit it: {len(inner)} missing, such as {inner[0]}.")
    if missing:
        log.warning("%s has no trained classifier, so its answers are random. Fine-tune it.", card.architecture)
    return network


def under_present_names(network: Any, weights: State) -> State:
    """Rename weights as `from_pretrained` does: transformers saves many under other names than its modules have."""
    if weights.keys() != network.state_dict().keys():
        with suppress_failure(), _quietly():
            loaded, found = type(network).from_pretrained(
                None, config=network.config, state_dict=dict(weights), dtype=torch.float32, output_loading_info=True
            )
            if not any(found.values()):
                return loaded.state_dict()
    return weights


def save_for_transformers(model: Classifier, folder: Path, outputs: int) -> None:
    """Write a folder from which `from_pretrained` loads the network, and a processor with its preprocessing."""
    network: Any = model.network
    names = model.card.classes or [f"LABEL_{label}" for label in range(outputs)]
    network.config.id2label = dict(enumerate(names))
    network.config.label2id = {name: label for label, name in enumerate(names)}
    with _quietly():
        processor_for(model.card).save_pretrained(folder)
        network.save_pretrained(folder)


def _config_of(settings: dict[str, Any]) -> Any:
    kind = settings.get("model_type")
    if kind in (None, "timm_wrapper") and "architecture" in settings:
        raise InputError(f"This is a model of timm. Give timm:{settings['architecture']}, with its --weights.")
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of type {kind!r}, and traso runs no code from the Hub. "
            "If you trust that code, give a Python file that builds the model."
        )
    config = AutoConfig.for_model(**_harmless(settings))
    if kind == "timm_wrapper" or type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(f"A model of type {kind!r} is no image classifier.")
    return config


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(own) if key.endswith("config") and isinstance(own, dict) else own
        for key, own in settings.items()
        if key not in _NOT_KEPT and not key.startswith("_")
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep its progress bars and reports out of a command's output, and put its settings back."""
    switches = transformers.logging
    level, had_bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity_error()
    switches.disable_progress_bar()
    try:
        yield
    finally:
        switches.set_verbosity(level)
        if had_bars:
            switches.enable_progress_bar()
