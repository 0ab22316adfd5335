"""Scores a run's chosen checkpoint with the ensemble. PGD-10 is enough to choose one, but can flatter it."""

import logging

from torch import nn

from traso.attacks.methods import strongest_attack
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.evaluation.run import evaluate
from traso.models.copying import copy_model
from traso.runtime import Runtime, RuntimeOptions
from traso.threats import Threat
from traso.training.loop import Training
from traso.training.rift import Rift
from traso.training.validation import accuracies

log = logging.getLogger(__name__)


def conclude(
    training: Training | Rift,
    checkpoint: str,
    model: nn.Module,
    validation: Images,
    budget: Threat,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    in_time: bool = True,
) -> nn.Module:
    """Run the strongest attack on a checkpoint, and return a copy of `model` with its weights.

    The result becomes `val/robust_accuracy` of that checkpoint and its epoch. PGD-10's stays as `val/pgd_accuracy`.
    """
    chosen, trained = training.checkpoints[checkpoint], copy_model(model)
    trained.eval()
    trained.load_state_dict(chosen.weights)
    same = [kept.scores for kept in training.checkpoints.values() if kept.epoch == chosen.epoch]
    # RiFT's checkpoint is a mixture of two epochs, and has no row of its own.
    rows = [row for row in training.history if row["epoch"] == chosen.epoch and chosen.scores.items() <= row.items()]
    for figures in (*training.history, *(kept.scores for kept in training.checkpoints.values())):
        figures["val/pgd_accuracy"] = figures["val/robust_accuracy"]
    if not in_time:
        log.warning("No time was left for the ensemble, so the robust accuracy is PGD-10's. Repeat the command for it.")
        chosen.scores["val/reliable"] = False
        return trained
    runtime, attacks = Runtime(trained, validation, options), [strongest_attack(budget)]
    result = evaluate(runtime, validation, attacks, [budget], progress=progress)
    for finding in result.doubts:
        log.warning("The robust accuracy on the validation images is unreliable. %s", finding.text)
    for figures in (*same, *rows):
        figures |= accuracies("robust", result.robust(budget), validation.labels)
    for scores in same:
        scores["val/reliable"] = result.reliable
    return trained
