"""Which part of what a model returns has its scores."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from traso.errors import InputError, check_choice
from traso.rates import Agreement


class UnclearOutputError(InputError):
    """More than one part of a model's output could be its scores."""


def parts_of(output: Any) -> dict[str, Any]:
    """All that a model returned, however it is nested, by name or by place. A part called `logits` comes first."""
    if torch.is_tensor(output):
        return {"0": output}
    members: Mapping[Any, Any]
    if isinstance(output, Mapping):
        members = output
    elif isinstance(output, tuple | list):
        members = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif dataclasses.is_dataclass(output):
        members = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    else:
        members = {"logits": output.logits} if hasattr(output, "logits") else {"0": output}
    parts: dict[str, Any] = {}
    for name, member in members.items():
        inner = parts_of(member) if isinstance(member, Mapping | tuple | list) else {"": member}
        parts |= {f"{name}.{key}".rstrip("."): part for key, part in inner.items()}
    return dict(sorted(parts.items(), key=lambda entry: not _is_logits(entry[0])))


def as_scores(part: Any, count: int) -> Tensor:
    """A part of the output for so many images, as float32 of shape (images, width)."""
    if not torch.is_tensor(part) or not part.is_floating_point():
        found = part.dtype if torch.is_tensor(part) else type(part).__name__
        raise TypeError(f"it must return a tensor of scores for each class, but returned {found}")
    # squeeze() takes away the axis of a batch of one.
    has_rows = part.shape[:1] == (count,) or (count == 1 and part.ndim < 2)
    if not has_rows or sum(side > 1 for side in part.shape[1:]) > 1:
        raise InputError(f"Expected scores of shape ({count} images, classes), got {tuple(part.shape)}.")
    return part.reshape(count, -1).float()


def possible_scores(parts: Mapping[str, Any], count: int) -> dict[int, Tensor]:
    """The parts that have a row for each image, by their places. There must be one."""
    found = {}
    for place, part in enumerate(parts.values()):
        with suppress(InputError, TypeError):
            found[place] = as_scores(part, count)
    return found or {0: as_scores(next(iter(parts.values()), None), count)}


def choose_part(
    names: list[str],
    scores: dict[int, Tensor],
    stated: str | None,
    classes: int,
    head: tuple[int, int],
    agreement: Callable[[int], Agreement] | None,
) -> int:
    """The place of the scores among the `possible_scores`. Doubt is refused.

    `classes` is the least that their number can be, and `head` has the inputs and outputs of the last layer to run.
    `agreement` gives a part's accuracy, if there are labels.
    """
    if stated is not None:
        by_name = {names[place]: place for place in scores} | {str(place): place for place in scores}
        return by_name[check_choice(stated, by_name, "part of the model's output")]
    # Logits and their softmax are one answer.
    orders = {
        place: own.argsort(stable=True).tolist() if own.shape[1] > 1 else own.tolist() for place, own in scores.items()
    }
    firsts = [place for place in scores if not any(orders[place] == orders[other] for other in scores if other < place)]
    widths = {place: max(2, scores[place].shape[1]) for place in firsts}
    wide = [place for place in firsts if widths[place] >= classes] or firsts
    if len(wide) == 1 or (wide[0] == 0 and _is_logits(names[0])):
        return wide[0]
    # Features, and the scores that the last layer makes of them.
    if sorted(scores[place].shape[1] for place in firsts) == sorted(head) and head[0] != head[1]:
        return next(place for place in firsts if scores[place].shape[1] == head[1])
    right = [place for place in wide if not agreement(place).is_near_chance] if agreement else []
    if len(fitting := [place for place in right or wide if len(right) == 1 or widths[place] == classes]) == 1:
        return fitting[0]
    listed = ", ".join(f"{names[place]} is {scores[place].shape[1]} wide" for place in firsts)
    raise UnclearOutputError(
        f"The model returns several parts ({listed}), and it is unclear which has the scores. "
        "Say which: import-model MODEL --output PART, or traso.classifier(model, output=PART)."
    )


def _is_logits(name: str) -> bool:
    return name.rpartition(".")[2] == "logits"
