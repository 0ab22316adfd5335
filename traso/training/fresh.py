"""A model that suits a data set: a new one, or a given one with a new head."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.data.labels import are_names, match_classes
from traso.errors import InputError
from traso.models.building import build, describe, for_its_size, replace_head
from traso.models.classifier import Classifier, ModelCard
from traso.models.copying import copy_model
from traso.models.formats.table import form_of
from traso.models.pairing import classes_to_match, count_outputs, framed_images
from traso.seeds import seeded
from traso.training.heads import last_layer
from traso.training.validation import training_images
from traso.usercode import SourceFile

log = logging.getLogger(__name__)
_STATISTICS_IMAGES = 1000


def default_architecture(dataset: Dataset, device: torch.device, preset: str | None = None) -> str:
    side = min(dataset.size) if dataset.size else 224
    if side > 64 and dataset.channels == 3:
        return "torchvision:resnet18"
    return "small-cnn" if side < 32 else "shallow-64" if device.type == "cpu" and preset != "paper" else "resnet18"


def fresh_model(
    spec: str, dataset: Dataset, size: tuple[int, int, int] | None, seed: int
) -> tuple[Classifier, SourceFile | None]:
    """Build a model with random weights, the data's classes, and its mean and standard deviation."""
    _check_classes(dataset)
    known, source = describe(spec)
    if form_of(known) not in (None, "hf"):
        raise InputError(f"{spec} has weights of its own. To fine-tune it, give it as the `model`.")
    # A photograph of many megapixels is no input size; the architecture's own is.
    large = dataset.shape is None or (known.input_size and min(dataset.shape[1:]) > min(known.input_size[1:]))
    size = size or (known.input_size if large else dataset.shape)
    if size is None:
        raise InputError("The images differ in size. Say which to train at, with --input-size C,H,W.")
    arguments = {"num_classes": len(dataset.classes), "in_chans": size[0]}
    arguments |= {"height": size[1], "width": size[2]} if form_of(known) == "hf" else {}
    resize = None if size == dataset.shape else min(size[1:])
    card = ModelCard(
        known.architecture, arguments, known.source, input_size=size, resize=resize, classes=dataset.classes
    )
    card = for_its_size(replace(card, definition=known.definition, like_transformers=known.like_transformers))
    model, sample = Classifier(build(card, source, seed=seed), card), framed_images(card, dataset)
    # A user's factory may not take the number of classes.
    if count_outputs(model, sample, len(dataset.classes)) != len(dataset.classes):
        model = with_new_head(model, dataset.classes, sample[:2].read(), seed)
    count = max(16, min(_STATISTICS_IMAGES, (1 << 24) // (size[0] * size[1] * size[2])))
    pixels = training_images(model, dataset)[0].sample(count, seed=0).read().double()
    # Rounded, so that a run that is resumed on another machine has the same model.
    mean, std = (v.round(decimals=4) for v in (pixels.mean((0, 2, 3)), pixels.std((0, 2, 3)).clamp_min(1e-2)))
    card = replace(model.card, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
    return Classifier(model.network, replace(card, neighbours=source.neighbour_digests()) if source else card), source


def model_to_fine_tune(model: Classifier, dataset: Dataset, seed: int, *, new_head: bool | None = None) -> Classifier:
    """Return the model, or a copy with a new head: by default, where the data's classes are not among its own."""
    _check_classes(dataset)
    sample = framed_images(model.card, dataset)
    outputs = count_outputs(model, sample, len(dataset.classes))
    if new_head is False or (new_head is None and _has_classes(model.card, outputs, dataset)):
        return model
    log.warning(
        "The model's last layer, of %d outputs, is replaced by a new one for the data's %d classes.",
        outputs, len(dataset.classes),
    )  # fmt: skip
    return with_new_head(model, dataset.classes, sample[:2].read(), seed)


def _check_classes(dataset: Dataset) -> None:
    if len(dataset.classes) < 2:
        raise InputError("Training needs labelled images of two classes or more.")


def _has_classes(card: ModelCard, outputs: int, dataset: Dataset) -> bool:
    # Labels 0, 1 and 2 fit any larger model, which does not make them its first three classes.
    if not (are_names(dataset.classes) or card.class_order):
        return len(dataset.classes) == outputs
    if not are_names(card.classes) and len(dataset.classes) == outputs:
        return True
    labels = torch.cat([torch.from_numpy(split.labels) for split in dataset.splits.values()])
    try:
        match_classes(classes_to_match(card, dataset, labels)[0], card.classes, outputs, card.class_order)
    except InputError:
        return False
    return True


def with_new_head(model: Classifier, classes: tuple[str, ...], sample: Tensor, seed: int) -> Classifier:
    """A copy in which the last layer that runs has an output for each of `classes`, and random weights."""
    network = copy_model(model.network)
    last = last_layer(Classifier(network, model.card), sample)
    head = next((name for name, layer in network.named_modules() if layer is last), "")
    if head:
        with seeded(seed, "head"):
            replace_head(network, head, len(classes))
    adapted = Classifier(network, replace(model.card, classes=classes, head=head, class_order=None, reading=None))
    try:
        fits = count_outputs(adapted, Images.of(sample), len(classes)) == len(classes)
    except InputError:
        fits = False
    if not (head and fits):
        raise InputError(
            f"Cannot give this model {len(classes)} outputs, since they do not come from one last layer. "
            "Import it with a head of that size."
        )
    return adapted
