"""The usual other ways to pair a model with its data, in all that its user has not stated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.data.labels import CLASS_ORDERS, match_by_name, match_classes, match_in_order, usual_order
from traso.errors import suppress_failure
from traso.models.building import unstated
from traso.models.classifier import Classifier, ModelCard
from traso.models.outputs import predict
from traso.models.pairing import classes_to_match, framed_images
from traso.runtime import Runtime
from traso.seeds import generator

Source = tuple[Dataset, str]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
_MOST_IMAGES, _FOR_STATISTICS, _UNKNOWN = 512, 32, -2
_MOST_LEARNT_CLASSES = 32
# Multiply-adds an image from which alternatives are tried on the fast twin, and given up sooner.
_COSTLY_TO_TRY = 5e8
_SIDES = (28, 32, 48, 64, 96, 112, 128, 160, 192, 224, 256, 299, 384)
_NORMALISATIONS: dict[str, Normalisation] = {
    "ImageNet's mean and std": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "MNIST's mean and std": ((0.1307,), (0.3081,)),
    "pixels from −1 to 1": ((0.5,), (0.5,)),
    "pixels from 0 to 1": ((0.0,), (1.0,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
    "Caffe's pixels": ((0.485, 0.458, 0.408), (1 / 255,)),
    "CIFAR-10's mean and std": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "CIFAR-10's mean and its narrower std": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "CLIP's mean and std": ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
    "Fashion-MNIST's mean and std": ((0.286,), (0.353,)),
}


@dataclass(frozen=True)
class Alternative:
    predictions: Callable[[Tensor], Tensor]  # for rows of the sample
    labels: Tensor  # of the whole sample
    how: str = ""
    take: dict[str, Any] = field(default_factory=dict)  # what to say of the model, so as to have this
    keep: dict[str, Any] = field(default_factory=dict)  # and so as not to
    instead: str = ""  # what to do, where nothing that is said of the model will
    variants: Callable[[], Sequence[Alternative]] = tuple  # worth trying once this one has proved better

    def hits(self, rows: Tensor) -> Tensor:
        return self.predictions(rows) == self.labels[rows]


class Sample:
    """Distinct images in a fixed random order. Each is read once, and run once in each way, when it is needed."""

    def __init__(self, runtime: Runtime, images: Images) -> None:
        distinct = torch.from_numpy(np.unique(images.keys.numpy(), return_index=True)[1])
        self.images = images[distinct[torch.randperm(len(distinct), generator=generator("pairing"))[:_MOST_IMAGES]]]
        self.runtime, self.classes, self._pixels = runtime, runtime.classes, dict[int, Tensor]()
        self.is_costly = runtime.cost.multiply_adds >= _COSTLY_TO_TRY
        self.present = self.changed(lambda pixels: pixels)

    def __len__(self) -> int:
        return len(self.images)

    def pixels(self, rows: Tensor) -> Tensor:
        if unread := [row for row in rows.tolist() if row not in self._pixels]:
            self._pixels.update(zip(unread, self.images[torch.tensor(unread)].read(self.runtime.device), strict=True))
        return torch.stack([self._pixels[row] for row in rows.tolist()])

    def changed(self, change: Callable[[Tensor], Tensor], **about: Any) -> Alternative:
        return self.answered(lambda rows: self._predict(change(self.pixels(rows))), **about)

    def reframed(self, framed: Images, **about: Any) -> Alternative:
        def answer(rows: Tensor) -> Tensor:
            pixels = replace(self.images, fetch=framed.fetch)[rows].read(self.runtime.device)
            if pixels.shape[1:] == self.runtime.shape and torch.equal(pixels, self.pixels(rows)):
                return self.present.predictions(rows)
            return self._predict(pixels)

        return self.answered(answer, **about)

    def answered(self, answer: Callable[[Tensor], Tensor], **about: Any) -> Alternative:
        known = torch.full((len(self),), _UNKNOWN)

        def predictions(rows: Tensor) -> Tensor:
            if len(new := rows[known[rows] == _UNKNOWN]):
                # A model may not take another size or range, and is then right on none.
                known[new] = -1
                with suppress_failure():
                    known[new] = torch.cat([answer(some).cpu() for some in new.split(self.runtime.block_size)])
            return known[rows]

        return Alternative(predictions, self.images.labels, **about)

    def _predict(self, pixels: Tensor) -> Tensor:
        # A count of errors is no verdict, so a large model may run as fast as it will when it is attacked.
        return predict(self.runtime.logits(pixels, exact=not self.is_costly))

    @property
    def is_poor(self) -> bool:
        return bool(self.present.hits(torch.arange(len(self))[:_FOR_STATISTICS]).float().mean() < 0.6)


def alternatives(sample: Sample, model: nn.Module, source: Source | None) -> Iterator[Alternative]:
    card = _card_of(model)
    # On images of one class, any change that biases the model would seem to mend it.
    is_varied = len(sample.images.labels.unique()) > 1
    if is_varied:
        yield from _class_orders(sample, card, source) if source else _label_orders(sample, card)
    # A model that traso trained has the preprocessing that it was trained with.
    if card.budget is not None:
        return
    open_fields = set() if card.is_published else unstated(card)
    yield from _normalisations(sample, card, open_fields)
    if is_varied and card.bgr is None and sample.runtime.shape[0] == 3:
        about = {"how": "with its channels as blue, green, red", "take": {"bgr": True}, "keep": {"bgr": False}}
        yield sample.changed(lambda pixels: pixels.flip(1), **about)
    if is_varied and source:
        yield from _framings(sample, card, open_fields, source)


def harmless_changes(sample: Sample) -> Iterator[Alternative]:
    def blurred(pixels: Tensor) -> Tensor:
        smaller = F.interpolate(pixels, [max(1, side // 2) for side in pixels.shape[2:]], mode="bilinear")
        return F.interpolate(smaller, pixels.shape[2:], mode="bilinear")

    yield sample.changed(blurred)
    yield sample.changed(lambda pixels: pixels.flip(3).roll((1, 1), (2, 3)))
    yield sample.changed(lambda pixels: pixels.roll((1, 1), (2, 3)))


def learnt_order(sample: Sample, model: nn.Module, source: Source | None) -> Alternative | None:
    """The order of the classes that suits the first half of the sample, unless their names give theirs."""
    card, count = _card_of(model), sample.classes
    names = source[0].classes if source else tuple(map(str, range(count)))
    is_named = source and match_by_name(names, card.classes, count) is not None
    if is_named or card.class_order or not len(names) == count <= _MOST_LEARNT_CLASSES:
        return None
    present, half = sample.present, torch.arange(len(sample) // 2)

    def confusion(rows: Tensor) -> Tensor:
        pairs = present.labels[rows] * count + present.predictions(rows).clamp_min(0)
        return pairs.bincount(minlength=count**2).view(count, count)

    first = confusion(half[: 2 * _FOR_STATISTICS])
    # No order does better than each class's commonest answer, nor than each answer's commonest class.
    at_best, total = min(int(first.amax(axis).sum()) for axis in (0, 1)), int(first.sum())
    if at_best < max(total / 2, int(first.trace()) + 0.05 * total):
        return None
    from scipy.optimize import linear_sum_assignment

    outputs = torch.from_numpy(linear_sum_assignment(2 * confusion(half) + torch.eye(count), maximize=True)[1])
    found = Alternative(present.predictions, outputs[present.labels], "with its outputs in another order")
    if source is None:
        return replace(found, keep={"trust_labels": True}, instead=f"give torch.tensor({outputs.tolist()})[labels]")
    places = torch.tensor(match_classes(names, card.classes, count))
    take = {"classes": tuple(names[label] for label in outputs[places].argsort())}
    return replace(found, take=take, keep={"class_order": usual_order(names, card.classes, count)})


def _card_of(model: nn.Module) -> ModelCard:
    return model.card if isinstance(model, Classifier) else ModelCard(type(model).__name__)


def _class_orders(sample: Sample, card: ModelCard, source: Source) -> Iterator[Alternative]:
    dataset, split = source
    classes, places = classes_to_match(card, dataset, torch.from_numpy(dataset.splits[split].labels))
    if card.class_order or match_by_name(classes, card.classes, sample.classes) is not None:
        return
    matched = {order: match_in_order(classes, sample.classes, order) for order in CLASS_ORDERS}
    labels = {order: torch.tensor(own)[places][sample.images.index] for order, own in matched.items() if own}
    keep = next(order for order, own in labels.items() if torch.equal(own, sample.images.labels))
    for order in labels.keys() - {keep}:
        how, take = f"if {CLASS_ORDERS[order]}", {"class_order": order}
        yield Alternative(sample.present.predictions, labels[order], how, take, {"class_order": keep})


def _label_orders(sample: Sample, card: ModelCard) -> Iterator[Alternative]:
    """In Python a label is an output's index, so it is the labels that have to change."""
    if card.class_order == "index":
        return
    labels = sample.images.labels
    as_text, in_text = (
        torch.tensor(sorted(range(sample.classes), key=str)),
        f"torch.tensor(sorted(range({sample.classes}), key=str))",
    )
    for own, how, call in (
        (labels - 1, f"if {CLASS_ORDERS['from-1']}", "labels - 1"),
        (labels + 1, f"if {CLASS_ORDERS['background']}", "labels + 1"),
        (as_text.argsort()[labels], "if its outputs are sorted as text (0, 1, 10, 2)", f"{in_text}.argsort()[labels]"),
        (as_text[labels], "if the labels are those of folders sorted as text (0, 1, 10, 2)", f"{in_text}[labels]"),
    ):
        if 0 <= own.min() <= own.max() < sample.classes:
            yield Alternative(sample.present.predictions, own, how, {}, {"trust_labels": True}, f"give {call}")


def _normalisations(sample: Sample, card: ModelCard, open_fields: set[str]) -> Iterator[Alternative]:
    """One of each group that are much alike, with the rest of the group as its variants."""
    if not (keys := [key for key in ("mean", "std") if key in open_fields]):
        return
    channels, present = sample.runtime.shape[0], {"mean": card.mean, "std": card.std}
    pixels = sample.pixels(torch.arange(len(sample))[:_FOR_STATISTICS])
    statistics = pixels.mean((0, 2, 3)), pixels.std((0, 2, 3)).clamp_min(0.01)
    own = {"its images' own mean and std": tuple(tuple(round(v, 3) for v in each.tolist()) for each in statistics)}
    groups: list[list[tuple[str, dict[str, Any]]]] = [[("", present)]]
    for name, (mean, std) in (_NORMALISATIONS | own).items():
        told = present | {key: {"mean": mean, "std": std}[key] for key in keys}
        is_for_these = len(mean) in (1, channels) and (channels == 1 or "MNIST" not in name)
        # A model that wants values in the hundreds gets nothing right without them.
        if is_for_these and (min(std) > 1 / 255 or sample.is_poor):
            alike = next((group for group in groups if _are_alike(group[0][1], told)), None)
            (groups.append([(name, told)]) if alike is None else alike.append((name, told)))

    def alternative(name: str, told: dict[str, Any]) -> Alternative:
        # The model's own normalisation is undone beforehand, so that the same twin serves.
        mean, std, old_mean, old_std = (
            pixels.new_tensor(values[:: -1 if card.bgr else 1]).view(-1, 1, 1)
            for values in (told["mean"], told["std"], card.mean, card.std)
        )
        take, keep = ({key: facts[key] for key in keys} for facts in (told, present))
        how = f"with {name}, the best of the usual ones (if you know those of its training, give those)"
        return sample.changed(lambda some: (some - mean) / std * old_std + old_mean, how=how, take=take, keep=keep)

    for group in groups[1:]:
        members = [alternative(*member) for member in group]
        yield replace(members[0], variants=partial(list, members))


def _are_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    (mean, std), (other_mean, other_std) = (map(np.mean, (own["mean"], own["std"])) for own in (one, other))
    return bool(abs(mean - other_mean) < 0.4 * min(std, other_std) and 0.75 < std / other_std < 1 / 0.75)


def _framings(sample: Sample, card: ModelCard, open_fields: set[str], source: Source) -> Iterator[Alternative]:
    dataset, split = source
    channels, height, width = sample.runtime.shape
    is_resizable = dataset.from_files or (card.resize and sample.images.fetch(np.zeros(1, int)).dtype == np.uint8)
    if not is_resizable or channels not in (1, 3):
        return

    def framed(told: ModelCard, how: str, take: dict[str, Any], keep: dict[str, Any]) -> Alternative:
        return sample.reframed(framed_images(told, dataset, split), how=how, take=take, keep=keep)

    @cache
    def sized(size: tuple[int, int]) -> Alternative:
        take, keep = {"input_size": (channels, *size)}, {"input_size": (channels, height, width)}
        return framed(card.told(**take), f"at {size[0]}×{size[1]} pixels, the best of the usual sizes", take, keep)

    if card.exif is None and dataset.from_files:
        yield framed(replace(card, exif=False), "with EXIF rotation ignored", {"exif": False}, {"exif": True})
    if card.resize_all is None and (card.resize or 0) > min(height, width) and dataset.size in (None, (height, width)):
        how = f"if images of {height}×{width} pixels are resized and cropped like any others"
        yield framed(replace(card, resize_all=True), how, {"resize_all": True}, {"resize_all": False})
    if "resize" in open_fields and (not dataset.size or dataset.size[0] * width != dataset.size[1] * height):
        take, keep = {"resize": (height, width)}, {"resize": (card.resize or min(height, width),)}
        yield framed(card.reframed((height, width), ()), "if images are squeezed to fit, and not cropped", take, keep)
    if "input_size" in open_fields:
        usual = [*([dataset.size] if dataset.size else []), *((side, side) for side in _SIDES)]
        smaller = [size for size in usual if size[0] < height]
        for size in dict.fromkeys([dataset.size, (height // 2, width // 2), (64, 64) if height > 64 else (32, 32)]):
            if size and 16 <= size[0] < height:
                yield replace(sized(size), variants=lambda: list(map(sized, smaller)))
        # A model of no stated size gets the files' size, which may well be below the one that it learnt at.
        if card.input_size is None and height < 224:
            larger = [size for size in usual if height < size[0] <= 8 * height]
            yield replace(sized((2 * height, 2 * width)), variants=lambda: list(map(sized, larger)))
