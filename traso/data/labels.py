"""Which of a model's outputs each class of a data set means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from traso.errors import InputError, blame_input

_IMAGENET_CLASSES = 1000
_MOST_RESPELT = 0.01
# How classes that are no names of the model's stand for its outputs.
CLASS_ORDERS = {
    "index": "a number is an output's index, and names are in the data's order",
    "text": "the classes are sorted as text, as ImageFolder sorts them",
    "natural": "the classes are sorted by their numbers, and without regard to case",
    "from-1": "the labels count from 1",
    "background": "the model's first output is a background class",
}


def match_classes(
    classes: Sequence[str], model_classes: Sequence[str], outputs: int, order: str | None = None
) -> list[int]:
    """Each class's output: by name or WordNet id, or else in the `order` given or the usual one."""
    if (matched := match_by_name(classes, model_classes, outputs)) is not None:
        return matched
    order = order or usual_order(classes, model_classes, outputs)
    if (matched := match_in_order(classes, outputs, order)) is None:
        raise InputError(
            f"The model has {outputs} outputs, and the data's {len(classes)} classes, which begin "
            f"{', '.join(classes[:3])}, do not fit them if {CLASS_ORDERS[order]}. "
            "Import the model with another --class-order, or name its outputs with --classes."
        )
    return matched


def match_by_name(classes: Sequence[str], model_classes: Sequence[str], outputs: int) -> list[int] | None:
    """Find each class's output by its name, or return None if the names leave doubt."""
    if tuple(classes) == tuple(model_classes):
        return list(range(len(classes)))
    by_name = _outputs_named(classes, model_classes)
    if all(len(found) == 1 for found in by_name):
        return [found[0] for found in by_name]
    if len(classes) == len(model_classes) and _are_the_same_list(classes, model_classes):
        return list(range(len(classes)))
    if outputs == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in classes):
        return _imagenet_indices(classes)
    return None


def match_in_order(classes: Sequence[str], outputs: int, order: str) -> list[int] | None:
    """Find each class's output in that order, or return None where the classes cannot stand in it."""
    if order in ("text", "natural"):
        # Indices tell which classes there are, even if the data has only some.
        every = list(map(str, range(outputs)))
        ranked = sorted(every if set(classes) <= set(every) else classes, key=_natural if order == "natural" else None)
        places = {name: place for place, name in enumerate(ranked)}
        return [places[name] for name in classes] if len(ranked) == outputs else None
    if not are_numbers(classes):
        return list(range(outputs)) if order == "index" and len(classes) == outputs else None
    matched = [int(name) + {"index": 0, "from-1": -1, "background": 1}[order] for name in classes]
    return matched if 0 <= min(matched) <= max(matched) < outputs else None


def usual_order(classes: Sequence[str], model_classes: Sequence[str], outputs: int) -> str:
    """Choose the order of classes that the model does not name. Order alone serves only for a model without names."""
    # Where a model's own names are numbers, "2" is a name and no index.
    indices = are_numbers(classes) and not (are_names(model_classes) and are_numbers(model_classes))
    if indices and match_in_order(classes, outputs, "index"):
        return "index"
    from_1 = indices and match_in_order(classes, outputs, "from-1")
    hint = " If the labels count from 1, import it with --class-order from-1." if from_1 else ""
    if are_names(model_classes):
        by_name = zip(classes, _outputs_named(classes, model_classes), strict=True)
        name, found = next((name, found) for name, found in by_name if len(found) != 1)
        problem = "more than one class" if found else "no class"
        raise InputError(
            f"The model has {problem} called {name!r}; its classes begin {', '.join(model_classes[:5])}. "
            f"Use data with the model's classes, or name them with import-model --classes.{hint}"
        )
    if len(classes) != outputs:
        raise InputError(
            f"The data has {len(classes)} classes and the model {outputs} outputs. "
            f"If they belong together, name the outputs with import-model --classes.{hint}"
        )
    if not are_numbers(classes):
        return "index"
    if sorted(classes) != sorted(classes, key=_natural):
        raise InputError(
            "The classes are numbers but no indices, and the model has no class names. Import it with --class-order "
            "natural (1, 2, …, 10) or text (1, 10, 2, …, as ImageFolder sorts them), or name them with --classes."
        )
    return "natural"


def are_names(classes: Sequence[str]) -> bool:
    return any(name != str(position) for position, name in enumerate(classes))


def are_numbers(classes: Iterable[str]) -> bool:
    return all(name.isdecimal() and len(name) < 99 for name in classes)


def _natural(name: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d{1,99})", name.casefold()))]


def _outputs_named(classes: Sequence[str], model_classes: Sequence[str]) -> list[list[int]]:
    exact, loose = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for output, known in enumerate(model_classes):
        exact[known].append(output)
        # ImageNet's names list synonyms: "tench, Tinca tinca".
        for form in {_plain(known), _plain(known.partition(",")[0])}:
            loose[form].append(output)
    return [exact[name] or loose[_plain(name)] for name in classes]


def _are_the_same_list(classes: Sequence[str], model_classes: Sequence[str]) -> bool:
    """Whether nearly all names agree, and none has moved. Lists of ImageNet's classes spell a few differently."""
    ours, theirs = ([_plain(name.partition(",")[0]) for name in names] for names in (classes, model_classes))
    differing = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    has_moved = not {own for own, _ in differing}.isdisjoint(other for _, other in differing)
    return len(differing) <= _MOST_RESPELT * len(classes) and not has_moved


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()


def _imagenet_indices(classes: Sequence[str]) -> list[int]:
    with blame_input("Matching WordNet ids needs timm's list of them", "Run: pip install timm"):
        from timm.data import ImageNetInfo

    index = {name: output for output, name in enumerate(ImageNetInfo().label_names())}
    if unknown := [name for name in classes if name not in index]:
        raise InputError(f"{unknown[0]} is not one of ImageNet's 1,000 classes. Remove that folder.")
    return [index[name] for name in classes]
