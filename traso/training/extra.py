"""A second set of training images, and labels for those that have none."""

import logging
from collections import deque
from dataclasses import replace

import torch
from torch import Tensor, nn

from traso.data.dataset import NO_LABEL
from traso.data.images import Images
from traso.errors import InputError
from traso.models.copying import copy_model
from traso.runtime import Runtime
from traso.training.loop import Training, TrainingJob
from traso.training.losses import OBJECTIVES
from traso.training.pace import stopwatch

log = logging.getLogger(__name__)
_TEACHER_EPOCHS, _TEACHER_TIME = 10, 0.15


def without_held_out(extra: Images, held_out_keys: Tensor) -> Images:
    """Leave out copies of validation and test images, on which the model would otherwise be judged."""
    kept = extra[~torch.isin(extra.keys, held_out_keys)]
    if not len(kept):
        raise InputError("All of `extra_data` is among the validation and test images. Give other images.")
    if len(kept) < len(extra):
        log.warning("Leaving out %d extra images, which are also validation or test images.", len(extra) - len(kept))
    return kept


def train_teacher(job: TrainingJob) -> nn.Module:
    """Train the job's model briefly without an attack, since a plain model labels best (Carmon et al., 2019)."""
    log.info("The extra images have no labels, so a plain model is trained to give them some.")
    own = job.recipe
    recipe = replace(
        own, loss=OBJECTIVES["clean"], attack_schedule="fixed", awp=0, min_clean_accuracy=None, rift_epochs=0,
        epochs=min(own.all_epochs, _TEACHER_EPOCHS), time=own.time and _TEACHER_TIME * own.time,
    )  # fmt: skip
    training = Training(**vars(replace(job, recipe=recipe, clock=stopwatch())))
    deque(training, 0)
    (teacher := copy_model(job.model)).load_state_dict(training.checkpoints["clean"].weights)
    return teacher


def model_labelled(extra: Images, runtime: Runtime, seen: Images, outputs: Tensor, labels: Tensor) -> Images:
    """Fill in the missing labels by a model, which gets the same images as `seen`.

    It chooses among its `outputs` for the training classes, which stand for `labels`.
    """

    def answers(block: Images) -> Tensor:
        return labels[runtime.logits(block.read(runtime.device)).cpu()[:, outputs].argmax(1)]

    guesses = torch.cat([*runtime.team.share(answers, runtime.blocks(seen))])
    return replace(extra, labels=extra.labels.where(extra.labels != NO_LABEL, guesses))
