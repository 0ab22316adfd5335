"""The extra images of a training run, as its model needs them."""

from typing import cast

import torch
from torch import nn

from traso.data.dataset import NO_LABEL
from traso.data.images import Images
from traso.errors import InputError
from traso.models.classifier import Classifier
from traso.models.pairing import framed_images, images_for
from traso.runtime import Runtime
from traso.steps.context import Context, Data, paired_runtime
from traso.training.extra import model_labelled, train_teacher, without_held_out
from traso.training.loop import TrainingJob


def extra_images(extra_data: Data, data: Data, job: TrainingJob, label_model: nn.Module | None) -> Images:
    """Return them with labels: their own, else those of `label_model`, else those of a model trained for that."""
    extra = _for_training(job.model, extra_data)
    if extra.shape != job.images.shape:
        raise InputError(f"The extra images have shape {extra.shape}, and the others {job.images.shape}. Resize them.")
    extra = without_held_out(extra, torch.cat([job.validation.keys, _test_keys(data, job)]))
    if extra.are_labelled:
        if label_model is not None:
            raise InputError("The extra images have labels, so `label_model` would do nothing. Leave it out.")
        return extra
    if label_model is None:
        labels = job.images.labels.unique()
        return model_labelled(extra, Runtime(train_teacher(job), job.images, job.options), extra, labels, labels)
    # It may size images and number classes in another way. The training images show how the numbers correspond.
    theirs = _for_training(label_model, data).at_rows(job.images.index)
    runtime = paired_runtime(label_model, data, theirs, Context(job.seed, job.options))
    outputs, labels = torch.stack([theirs.labels, job.images.labels]).unique(dim=1)
    return model_labelled(extra, runtime, _for_training(label_model, extra_data).at_rows(extra.index), outputs, labels)


def _for_training(model: nn.Module, data: Data) -> Images:
    """A data set's training split, or all of it where it has none."""
    if isinstance(data, Images):
        return data
    split, classifier = "train" if "train" in data.splits else "test", cast(Classifier, model)
    if (data.splits[split].labels == NO_LABEL).any():
        return framed_images(classifier.card, data, split)
    return images_for(classifier, data, split)


def _test_keys(data: Data, job: TrainingJob) -> torch.Tensor:
    if isinstance(data, Images):
        return job.validation.keys[:0]
    keys = torch.from_numpy(data.splits["test"].keys)
    return keys if "train" in data.splits else keys[~torch.isin(keys, job.images.keys)]
