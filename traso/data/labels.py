"""Which of a model's outputs each class of a data set means."""

import re
from collections.abc import Sequence

from traso.errors import InputError, blame_input

_IMAGENET_CLASSES = 1000


def match_classes(classes: Sequence[str], model_classes: Sequence[str], outputs: int) -> list[int]:
    """Match by name, by index or by WordNet id. Order alone serves only for a model without names."""
    by_name = [_outputs_named(name, model_classes) for name in classes] if len(model_classes) else []
    if tuple(classes) == tuple(model_classes):
        return list(range(len(classes)))
    if by_name and all(len(found) == 1 for found in by_name):
        return [found[0] for found in by_name]
    # Where a model's own names are numbers, "2" is a name and no index.
    numbered = are_names(model_classes) and all(name.isdecimal() for name in model_classes)
    if not numbered and all(name.isdecimal() and int(name) < outputs for name in classes):
        return [int(name) for name in classes]
    if outputs == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in classes):
        return _imagenet_indices(classes)
    if are_names(model_classes):
        name, found = next((name, found) for name, found in zip(classes, by_name, strict=True) if len(found) != 1)
        problem = "more than one class" if found else "no class"
        raise InputError(
            f"The model has {problem} called {name!r}; its classes begin {', '.join(model_classes[:5])}. "
            "Use data with the model's classes, or name them with import-model --classes."
        )
    if len(classes) != outputs:
        raise InputError(
            f"The data has {len(classes)} classes and the model {outputs} outputs. "
            "If they belong together, name the outputs with import-model --classes."
        )
    return list(range(outputs))


def are_names(classes: Sequence[str]) -> bool:
    return any(name != str(position) for position, name in enumerate(classes))


def _outputs_named(name: str, model_classes: Sequence[str]) -> list[int]:
    if exact := [output for output, known in enumerate(model_classes) if known == name]:
        return exact
    wanted = _plain(name)
    # ImageNet's names list synonyms: "tench, Tinca tinca".
    return [
        output
        for output, known in enumerate(model_classes)
        if wanted in (_plain(known), _plain(known.partition(",")[0]))
    ]


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()


def _imagenet_indices(classes: Sequence[str]) -> list[int]:
    with blame_input("Matching WordNet ids needs timm's list of them", "Install timm."):
        from timm.data import ImageNetInfo

    index = {name: output for output, name in enumerate(ImageNetInfo().label_names())}
    if unknown := [name for name in classes if name not in index]:
        raise InputError(f"{unknown[0]} is not one of ImageNet's 1,000 classes. Remove that folder.")
    return [index[name] for name in classes]
