"""The one examination of a model: how its output is read, and whether an image's answer is its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.errors import InputError, blame_input, suppress_failure
from traso.models.classifier import Classifier, ModelCard
from traso.models.copying import copy_model
from traso.models.opaque import opaque_part
from traso.models.outputs import Access, Batches, Logits, Reading, Scale, log_of, predict, same_logits
from traso.models.parts import UnclearOutputError, choose_part, parts_of, possible_scores
from traso.models.probe import Probe, probe_images, usual_shapes
from traso.rates import Agreement
from traso.seeds import random_streams
from traso.torch_internals.settings import true_float32

IS_RANDOM = (
    "The model is random: two passes over the same images gave different outputs, so no verdict would hold. "
    "Turn its noise or dropout off in eval mode, or fix its seed inside forward()."
)
_CPU = torch.device("cpu")
_BATCH, _SCALE_IMAGES, _DRAWS = 3, 64, 100
# Kernels round differently for each size of batch, by less than this.
_BATCH_ERROR = 1e-3


@dataclass(frozen=True)
class Examination:
    """What is stored with a model and with a detector."""

    reading: Reading
    probe: Probe

    @classmethod
    def of(cls, model: nn.Module, images: Images, classes: int = 0) -> Examination:
        examined = examine(model, images, classes=classes)
        return cls(examined.reading, Probe.of(examined, images.shape))

    def holds_for(self, model: nn.Module) -> bool:
        """Whether the model still gives the scores that it gave on the probe."""
        with suppress_failure():
            return self.probe.matches(Probe.of(Logits(_plain_copy(model, _CPU), self.reading).eval(), self.probe.shape))
        return False


def examine(
    model: nn.Module,
    images: Images,
    device: torch.device = _CPU,
    *,
    classes: int = 0,
    known: Reading | None = None,
    output: str | None = None,
) -> Logits:
    """A float32 copy of the model in eval mode, which gives logits. A random or stateful model is refused.

    `classes` is the least that their number can be, beyond what the labels show. A reading that is `known`, or that
    the model's card has, is kept. Otherwise the scores are the part that `output` or the card names, if either does.
    """
    plain, card = _plain_copy(model, device), model.card if isinstance(model, Classifier) else ModelCard("")
    known = known or (card.reading if output is None else None)
    real = images[:_BATCH].read(device)
    # The faint image shows up a model that scales by its batch's extremes, which real images often share.
    batch = torch.cat([real, probe_images(real.shape[1:])[:1].to(device)])
    with _trying(plain, batch):
        before = [tensor.clone() for tensor in plain.buffers()]
        names, parts, batches, head = _first_pass(plain, batch)
        if known and known.part in parts and parts[known.part].shape[1] == known.width:
            reading = replace(known, batches="one" if batches == "one" else known.batches)
        else:
            known, classes = None, max(len(card.classes), classes, int(images.labels.max()) + 1)
            agreement = partial(_agreement, plain, parts, batches, images) if images.are_labelled else None
            try:
                part = choose_part(names, parts, output or card.output, classes, head, agreement)
            except UnclearOutputError:
                if not card.is_unexamined:
                    raise
                part = min(parts)
            reading = Reading(part, parts[part].shape[1], batches=batches)
        examined, streams = Logits(plain, reading).eval(), random_streams()
        scores = examined.scores(batch.clone())
        again = examined.scores(batch.clone()) if reading.batches == "one" else parts[reading.part]
        if streams != random_streams():
            _check_draws(examined, batch[:2])
        _check_repeats(model, examined, batch, again, scores, before)
        if not known or (known.scale != "logits" and not _are_probabilities(scores)):
            examined.reading = replace(examined.reading, scale=_scale(examined, scores, images))
        if reading.batches == "any":
            examined.reading = replace(examined.reading, batches=_batches(examined, batch, scores))
    return examined


def reading_in_training(examined: Logits, sample: Tensor) -> Reading:
    """How to read a model in training mode, in which it may leave out its softmax or add its features."""
    model, width = copy_model(examined).train(), examined.reading.width
    batch = torch.cat([sample, probe_images(sample.shape[1:]).to(sample.device)])
    with _trying(model, batch, " in training mode"):
        _, parts, batches, _ = _first_pass(model.model, batch)
        if not (fitting := [place for place, part in parts.items() if part.shape[1] == width]):
            raise InputError(f"In training mode the model returns no scores for its {width} classes. Have it do so.")
        part = examined.reading.part if examined.reading.part in fitting else fitting[0]
        model.in_training = Reading(part, width, batches=batches)
        return replace(model.in_training, scale=_scale(model, parts[part], Images.of(batch)))


def examine_without_data(model: Classifier) -> Examination | None:
    """Examine a model on the probe alone, at the model's own size or the first usual one that it takes.

    None if it takes no usual size, or only data can tell which part of its output has the scores.
    """
    card = model.card
    channels = [max(len(card.mean), len(card.std))] if len(card.mean + card.std) > 2 else [3, 1]
    shape = card.input_size or next((shape for shape in usual_shapes(channels) if takes(model, shape)), None)
    with suppress(UnclearOutputError):
        return Examination.of(model, Images.of(probe_images(shape))) if shape else None
    return None


def takes(model: nn.Module, shape: Sequence[int]) -> bool:
    """Whether a model on the CPU gives scores for images of this shape."""
    try:
        return bool(output_widths(model, probe_images(shape)[:2]))
    except InputError as error:
        # No other shape would mend these.
        if isinstance(error.__cause__, ImportError | NameError | OSError | TypeError):
            raise
        return False


def output_widths(model: nn.Module, images: Tensor) -> list[int]:
    """Run a copy of the model on the images' device. Each part that could be the scores has its width."""
    with _trying(plain := _plain_copy(model, images.device), images):
        return [part.shape[1] for part in _first_pass(plain, images)[1].values()]


def access_of(model: nn.Module, images: Images) -> Access:
    """The most that a model gives an attacker. One that has not answered yet is asked about some of the images."""
    if (part := opaque_part(model)) is None:
        return "gradients"
    if part.source.gives_labels is None:
        output_widths(model, images[:2].read())
    return "labels" if part.source.gives_labels else "scores"


def _plain_copy[M: nn.Module](model: M, device: torch.device) -> M:
    # A model's own train() need not return it.
    (copy := copy_model(model).to(device, torch.float32)).eval()
    return copy


@contextmanager
def _trying(copy: nn.Module, batch: Tensor, mode: str = "") -> Iterator[None]:
    """Run a copy. A layer that is no part of it is still the user's own, and must not update its statistics."""
    own, thread = set(copy.modules()), threading.get_ident()

    def check(layer: nn.Module, inputs: Any) -> None:
        is_outside = layer not in own and threading.get_ident() == thread
        if is_outside and layer.training and list(layer.buffers(recurse=False)):
            raise InputError(
                f"The model runs a {type(layer).__name__} that is not among its modules(), where eval() would reach "
                "it. Make that layer an attribute of the model, or put it in an nn.ModuleList."
            )

    with (
        blame_input(f"The model fails{mode} on images of shape {tuple(batch.shape[1:])}"),
        torch.no_grad(),
        true_float32(batch.device),
        nn.modules.module.register_module_forward_pre_hook(check),
    ):
        yield


def _first_pass(model: nn.Module, batch: Tensor) -> tuple[list[str], dict[int, Tensor], Batches, tuple[int, int]]:
    """The names of the output's parts; those that could be scores; and the sizes of the last weighted layer to run."""
    heads = [(0, 0)]

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            heads.append((layer.weight.shape[1], len(layer.weight)))

    def run(images: Tensor) -> tuple[list[str], dict[int, Tensor]]:
        with nn.modules.module.register_module_forward_hook(note):
            parts = parts_of(model(images.clone()))
        return list(parts), possible_scores(parts, len(images))

    try:
        return *run(batch), "any", heads[-1]
    except Exception:
        with suppress_failure():
            return *run(batch[:1]), "one", heads[-1]
        raise


def _agreement(model: nn.Module, parts: dict[int, Tensor], batches: Batches, images: Images, part: int) -> Agreement:
    reading, some = Reading(part, parts[part].shape[1], batches=batches), images.sample(_SCALE_IMAGES, seed=0)
    logits = Logits(model, reading).eval()(some.read(parts[part].device))
    return Agreement.of(predict(logits).cpu(), some.labels, reading.classes)


def _check_draws(examined: Logits, batch: Tensor) -> None:
    """Refuse a model that acts on the random numbers that it draws, if only now and then, as RandomApply does."""
    first = examined.scores(batch.clone())
    if not all(_same_scores(examined.scores(batch.clone()), first, 1e-4) for _ in range(_DRAWS)):
        raise InputError(IS_RANDOM)


def _check_repeats(
    model: nn.Module, examined: Logits, batch: Tensor, first: Tensor, second: Tensor, buffers: list[Tensor]
) -> None:
    """Refuse a model that gives the same batch two answers. A drift counts however slow it is."""
    if torch.equal(first.nan_to_num(), second.nan_to_num()):
        return
    drifts = not all(map(torch.equal, buffers, examined.model.buffers(), strict=False))
    if _same_scores(first, second, 1e-4) and not drifts:
        return
    fresh = [Logits(_plain_copy(model, batch.device), examined.reading).eval().scores(batch.clone()) for _ in range(2)]
    if _same_scores(fresh[0], fresh[1], 1e-4):
        raise InputError(
            "The model keeps state: its answer depends on earlier passes, so no verdict would hold. "
            "Reset that state at the start of forward(), and stop any layer from learning in eval mode."
        )
    raise InputError(IS_RANDOM)


def _scale(examined: Logits, scores: Tensor, images: Images) -> Scale:
    """Tell logits, probabilities and sigmoids apart, also on wild inputs, where they are not alike by chance."""
    if not _are_probabilities(scores):
        return "logits"
    device = scores.device
    probe, tried = probe_images(images.shape).to(device), [scores]
    for gain in (1, -100, 100):
        # A model may insist on pixels in [0, 1].
        with suppress_failure():
            tried.append(examined.scores(0.5 + (probe - 0.5) * gain))
    tried += [examined.scores(some.read(device)) for some in images.sample(_SCALE_IMAGES, seed=0).blocks(8)]
    if not _are_probabilities(scores := torch.cat(tried)):
        return "logits"
    # A softmax in half precision is this far from summing to 1.
    return "sigmoids" if scores.shape[1] > 1 and ((scores.sum(1) - 1).abs() > 1e-2).any() else "probabilities"


def _batches(examined: Logits, batch: Tensor, scores: Tensor) -> Batches:
    """The sizes of batch in which an image gets the scores that it got among the others."""
    fails_alone = True
    for batches in ("any", "two or more"):
        alone = Logits(examined.model, replace(examined.reading, batches=batches)).eval()
        with suppress_failure():
            found = torch.cat([alone.scores(image.clone()) for image in batch[-2:].split(1)])
            if batches == "any":
                fails_alone = False
            if _same_scores(found, scores[-2:], _BATCH_ERROR):
                return batches
    if fails_alone:
        raise InputError(
            "The model's answer for an image depends on the rest of its batch, and it cannot take one image alone. "
            "Let it take any number of images, and give any BatchNorm running statistics (track_running_stats=True)."
        )
    return "one"


def _are_probabilities(scores: Tensor) -> bool:
    return not bool(((scores < 0) | (scores > 1 + 1e-6)).any()) and not bool(scores.isnan().all())


def _same_scores(scores: Tensor, reference: Tensor, tolerance: float) -> bool:
    if scores.shape != reference.shape:
        return False
    # A sure model's probabilities hide a change that their logarithms show.
    if _are_probabilities(reference):
        scores, reference = log_of(scores), log_of(reference)
    width = max(2, scores.shape[1])
    return same_logits(scores.expand(-1, width), reference.expand(-1, width), tolerance)
