"""The forms of a model that bring their own definition, which its artifact then holds."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from traso.errors import InputError, blame_input
from traso.models.classifier import ModelCard
from traso.models.file_formats import model_format
from traso.models.weights import State, load_weights

# By the prefix of their architecture: the libraries that each needs, which the extra of that name installs.
LIBRARIES = {"hf": ("transformers",), "onnx": ("onnx", "onnxruntime", "onnx2pytorch"), "pt2": (), "torchscript": ()}
# Loading one of these can run any code.
PROGRAMS = ("pt2", "torchscript")


def form_of(card: ModelCard) -> str | None:
    prefix = card.architecture.partition(":")[0]
    return prefix if prefix in LIBRARIES else None


def require_libraries(form: str, *more: str) -> None:
    if missing := [name for name in (*LIBRARIES[form], *more) if not find_spec(name)]:
        raise InputError(f"This model needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")


def describe_hub_model(name: str) -> ModelCard:
    require_libraries("hf")
    from traso.models.formats import huggingface

    return huggingface.describe_hub_model(name)


def describe_file(path: Path) -> ModelCard:
    """The card of an ONNX, torch.export or TorchScript file, from what the file says of itself."""
    with blame_input(f"Cannot read {path}"):
        require_libraries(form := model_format(path))
        card = ModelCard(f"{form}:{path.name}")
        if form == "onnx":
            from traso.models.formats.onnx_files import onnx_facts, read_onnx

            content = read_onnx(path)
            return replace(card, definition=content, **onnx_facts(content))
        card = replace(card, definition=(content := path.read_bytes()))
    if form == "torchscript":
        return card
    from traso.models.formats.exported import exported_shape, load_exported

    return replace(card, input_size=exported_shape(load_exported(content)))


def load_into(network: nn.Module, card: ModelCard, weights: State) -> None:
    """Load all of the weights or none, under any names that the card's form has for them."""
    if form_of(card) == "hf":
        from traso.models.formats.huggingface import under_present_names

        weights = under_present_names(network, weights)
    load_weights(network, weights)


def build_defined(form: str, card: ModelCard, *, pretrained: bool) -> nn.Module:
    """The network that a card's definition describes. A file's comes with its weights."""
    require_libraries(form)
    if not card.definition:
        raise InputError(f"{card.architecture} has lost its definition. Import it again.")
    if form == "hf":
        from traso.models.formats.huggingface import hub_network

        return hub_network(card, pretrained=pretrained)
    if form == "onnx":
        from traso.models.formats.onnx_conversion import onnx_network

        return onnx_network(card.definition, card.input_size)
    if form == "pt2":
        from traso.models.formats.exported import exported_network, load_exported

        return exported_network(load_exported(card.definition))
    from traso.models.formats.scripted import scripted_network
    from traso.torch_internals.torchscript import load_torchscript

    return scripted_network(load_torchscript(card.definition), card.input_size)
