"""From a name such as `resnet18`, `timm:NAME` or `FILE.py:FACTORY` to a classifier."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from traso.disk import home_path
from traso.errors import InputError, blame_input, check_choice, look_up
from traso.functions import signature_of
from traso.models.builtin import ARCHITECTURES
from traso.models.classifier import Classifier, ModelCard
from traso.models.examination import takes
from traso.models.file_formats import MODEL_SUFFIXES
from traso.models.formats.objects import as_network, is_model
from traso.models.formats.table import build_defined, describe_file, describe_hub_model, form_of, load_into
from traso.models.libraries import timm_facts, timm_with, torchvision_facts, torchvision_with
from traso.models.opaque import Opaque
from traso.models.weights import State, renamed_for
from traso.seeds import seeded
from traso.usercode import SourceFile, names_file, read_reference

log = logging.getLogger(__name__)
# torchvision's published weights change these attributes, so a rebuilt network must be told of them.
_SET_BY_WEIGHTS = ("transform_input", "aux_logits", "image_size")
_ARGUMENTS = ("num_classes", "in_chans", "height", "width", *_SET_BY_WEIGHTS)


def describe(spec: str) -> tuple[ModelCard, SourceFile | None]:
    """What the name alone says about a model, and the user's file if it names one."""
    if names_file(spec):
        source, factory = read_reference(spec)
        return ModelCard(f"{source.path.name}:{factory}", source=source.digest), source
    library, _, name = spec.partition(":")
    if library == "timm":
        return ModelCard(spec, **timm_facts(name)), None
    if library == "torchvision":
        return ModelCard(spec, **torchvision_facts(name)), None
    if spec in ARCHITECTURES:
        return ModelCard(spec), None
    if library == "hf" or ((path := home_path(spec)) / "config.json").is_file():
        return describe_hub_model(name if library == "hf" else spec), None
    if path.exists() or path.suffix in MODEL_SUFFIXES:
        return describe_file(path), None
    if "." in spec or ":" in spec or "/" in spec:
        raise InputError(
            f"Unknown model {spec!r}. Give a model's file, FILE.py:FACTORY, hf:NAME, timm:NAME, torchvision:NAME "
            "or a built-in name."
        )
    return ModelCard(check_choice(spec, ARCHITECTURES, "model")), None


def unstated(card: ModelCard) -> set[str]:
    """Which of its normalisation, size and resize a model has only by default, or from its library."""
    of_library = card.architecture.startswith(("timm:", "torchvision:"))
    usual = describe(card.architecture)[0] if of_library else ModelCard(card.architecture)
    # A new size keeps the library's margin, which does not make that the user's.
    margin = usual.told(input_size=card.input_size).resize if card.input_size else None
    same = {key for key in ("mean", "std", "input_size") if getattr(card, key) == getattr(usual, key)}
    return (same | ({"resize"} if (card.resize, card.squash) == (margin, usual.squash) else set())) - set(card.stated)


def with_stated(card: ModelCard, given: Iterable[str]) -> ModelCard:
    """Note those of the fields that the user gave which could be taken for defaults."""
    return replace(card, stated=tuple(sorted({*card.stated, *unstated(card).intersection(given)})))


def build(card: ModelCard, source: SourceFile | None = None, *, pretrained: bool = False, seed: int = 0) -> nn.Module:
    """A new network. Only `pretrained` downloads anything."""
    arguments = {check_choice(key, _ARGUMENTS, "model argument"): int(n) for key, n in card.arguments.items()}
    library, _, name = card.architecture.rpartition(":")
    with blame_input(f"Cannot build {card.architecture}"), seeded(seed, "weights"):
        if source is not None:
            network = _own_network(source.load(name), card.architecture, arguments)
        elif form := form_of(card):
            network = build_defined(form, card, pretrained=pretrained)
        elif library == "timm":
            size = {"img_size": (arguments.pop("height"), arguments.pop("width"))} if "height" in arguments else {}
            network = timm_with(name).create_model(name, pretrained=pretrained, **arguments, **size)
        elif library == "torchvision":
            if arguments.pop("in_chans", 3) != 3:
                raise InputError("torchvision's models take three channels. Use a built-in or timm model.")
            network = torchvision_with(name).get_model(name, weights="DEFAULT" if pretrained else None, **arguments)
        else:
            network = look_up(card.architecture, ARCHITECTURES, "model")(**arguments)
        if card.head:
            replace_head(network, card.head, len(card.classes))
    if source and seed:
        # A stored model is built from seed 0, which must also give it any tensor that is not in its state.
        (stored := build(card, source)).load_state_dict(network.state_dict())
        return stored
    return network


def _own_network(named: Any, architecture: str, arguments: dict[str, int]) -> nn.Module:
    """What a user's factory makes; or the named function itself, if it takes the images."""
    accepted = signature_of(named).parameters
    given = {key: value for key, value in arguments.items() if key in accepted}
    needed = [own for own in accepted.values() if own.default is own.empty and own.kind <= own.POSITIONAL_OR_KEYWORD]
    if len(needed) == 1 and needed[0].name not in _ARGUMENTS and not isinstance(named, type):
        hint = f"The images were given as {needed[0].name!r}. If this is a factory, give that parameter a default."
        return as_network(named) if isinstance(named, nn.Module) else Opaque(named, hint=hint)
    with blame_input(f"Cannot call {architecture}", "Name a function that makes the model by itself."):
        signature_of(named).bind(**given)
    if not is_model(made := named(**given)):
        raise InputError(f"{architecture} returned {type(made).__name__}; expected a torch.nn.Module or a function.")
    network = as_network(made)
    # A script's checkpoints must still fit, and its rewriting may add constants or leave weights out.
    is_changed = isinstance(made, ScriptModule) and made.state_dict().keys() != network.state_dict().keys()
    return made if is_changed else network


def replace_head(network: nn.Module, name: str, outputs: int) -> None:
    old = network.get_submodule(name)
    new: nn.Module
    if isinstance(old, nn.Linear):
        new = nn.Linear(old.weight.shape[1], outputs, old.bias is not None)
    elif isinstance(old, nn.Conv2d):
        sizes: Any = (old.kernel_size, old.stride, old.padding, old.dilation)
        new = nn.Conv2d(old.in_channels, outputs, *sizes, bias=old.bias is not None)  # type: ignore[misc]
    else:
        raise InputError(f"The model's head, {name}, is neither a linear layer nor a convolution.")
    network.set_submodule(name, new)


def for_its_size(card: ModelCard, weights: State | None = None) -> ModelCard:
    """Add the input size to the arguments of a transformer, whose position embeddings are made for one size."""
    library, _, name = card.architecture.partition(":")
    config = timm_with(name).get_pretrained_cfg(name) if library == "timm" else None
    if not card.input_size or not (
        getattr(config, "fixed_input_size", False) or card.architecture.startswith("torchvision:vit")
    ):
        return card
    if card.input_size[1:] == (describe(card.architecture)[0].input_size or card.input_size)[1:]:
        return card
    # Some take any size as they are.
    if takes(native := build(replace(card, arguments={})), (3, *card.input_size[1:])):
        saved = renamed_for(native, weights or {})
        if all(saved.get(key, own).shape == own.shape for key, own in native.named_parameters() if "pos_emb" in key):
            return card
    _, height, width = card.input_size
    return replace(
        card, arguments=card.arguments | ({"height": height, "width": width} if config else {"image_size": height})
    )


def assemble(card: ModelCard, source: SourceFile | None, weights: State | None, seed: int = 0) -> Classifier:
    """A user's model: with the weights given, else the published ones, else those that it is built with."""
    card, published = for_its_size(card, weights), card.architecture.startswith(("timm:", "torchvision:", "hf:"))
    if weights is None and card.architecture in ARCHITECTURES:
        log.warning("%s has random weights, since no --weights were given.", card.architecture)
        sizes = {"num_classes": len(card.classes), "in_chans": card.input_size[0] if card.input_size else 0}
        card = replace(card, arguments={key: size for key, size in sizes.items() if size})
    if source and weights is not None:
        card = replace(card, arguments=card.arguments | _required_sizes(card, source))
    card = replace(card, is_published=published and weights is None)
    network = build(card, source, pretrained=card.is_published, seed=seed)
    # A folder may lack its processor, and the pairing must then be checked.
    card = replace(card, is_published=card.is_published and (form_of(card) != "hf" or card.resize is not None))
    if isinstance(network, Opaque) and card.definition:
        log.warning("The model has no gradients, since %s.", network.why)
    if weights is not None:
        if sizes := _sizes_in(weights, network):
            card = replace(card, arguments=card.arguments | sizes)
            if published and len(card.classes) != sizes.get("num_classes", len(card.classes)):
                if card.classes != describe(f"hf:{card.location}" if card.location else card.architecture)[0].classes:
                    raise InputError(
                        f"The weights have {sizes['num_classes']} classes, but --classes names {len(card.classes)}."
                    )
                # The published names do not describe a head of another size.
                card = replace(card, classes=())
            network = build(card, source, seed=seed)
            if head := _other_head(weights, network):
                # The factory takes no number of classes, so whoever fine-tuned it replaced its last layer.
                card = replace(card, head=head, classes=card.classes or tuple(map(str, range(sizes["num_classes"]))))
                network = build(card, source, seed=seed)
        load_into(network, card, weights)
    if card.architecture.startswith("torchvision:"):
        kept = {key: int(getattr(network, key)) for key in _SET_BY_WEIGHTS if hasattr(network, key)}
        card = replace(card, arguments=card.arguments | kept)
    return Classifier(network, replace(card, neighbours=source.neighbour_digests()) if source else card)


def open_model(spec: str, seed: int = 0) -> Classifier:
    """The model that a name or a file gives by itself."""
    return assemble(*describe(spec), None, seed)


def _required_sizes(card: ModelCard, source: SourceFile) -> dict[str, int]:
    """A first guess at the sizes that a factory cannot do without. `_sizes_in` then corrects it."""
    with blame_input(f"Cannot build {card.architecture}"):
        accepted = signature_of(source.load(card.architecture.rpartition(":")[2])).parameters
    guesses = {"num_classes": len(card.classes) or 2, "in_chans": 3}
    return {key: n for key, n in guesses.items() if key in accepted and accepted[key].default is accepted[key].empty}


def _other_head(weights: State, network: nn.Module) -> str | None:
    """The one layer whose outputs differ in number from the checkpoint's."""
    weights = renamed_for(network, weights)
    layers = {
        key.rpartition(".")[0]
        for key, tensor in network.named_parameters()
        if key in weights and weights[key].shape != tensor.shape and weights[key].shape[1:] == tensor.shape[1:]
    }
    return layers.pop() if len(layers) == 1 else None


def _sizes_in(weights: State, network: nn.Module) -> dict[str, int]:
    """The classes and channels of a checkpoint, where they are not the architecture's usual ones."""
    weights = renamed_for(network, weights)
    own = [(key, tensor) for key, tensor in network.named_parameters() if tensor.ndim > 1 and key in weights]
    changed = [(tensor, weights[key]) for key, tensor in own if tensor.shape != weights[key].shape]
    sizes = {}
    for tensor, saved in changed:
        if tensor.shape[1:] == saved.shape[1:]:
            sizes["num_classes"] = saved.shape[0]
        elif tensor.ndim == saved.ndim == 4 and tensor.shape[1] == 3:
            sizes["in_chans"] = saved.shape[1]
    return sizes
