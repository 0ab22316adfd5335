"""The end of a run: the ensemble's verdict on the checkpoint that is passed on."""

import logging

from torch import nn

from traso.attacks.methods import strongest_attack
from traso.callbacks import Progress
from traso.evaluation.run import evaluate
from traso.models.copying import copy_model
from traso.runtime import Runtime
from traso.training.loop import Training
from traso.training.rift import Rift
from traso.training.validation import accuracies, ensemble_passes

log = logging.getLogger(__name__)
_FEWEST_IMAGES = 50


def conclude(training: Training | Rift, checkpoint: str, progress: Progress, *, in_time: bool) -> nn.Module:
    """Run the strongest attack on a checkpoint, and return a copy of the model with its weights.

    PGD-10 is enough to choose a checkpoint, but can flatter it.
    The result becomes `val/robust_accuracy` of that checkpoint and its epoch. PGD-10's stays as `val/pgd_accuracy`.
    """
    chosen, trained = training.checkpoints[checkpoint], copy_model(training.model)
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
    validation, budget = training.validation, training.recipe.union
    if isinstance(training, Training):
        affordable = (
            training.pace.passes_left / ensemble_passes(chosen.scores["val/robust_accuracy"]) / len(budget.members)
        )
        validation = validation.sample(int(min(max(affordable, _FEWEST_IMAGES), len(validation))), seed=0)
    if len(validation) < len(training.validation):
        log.info("The time that is left lets the ensemble attack %d of the validation images.", len(validation))
    runtime = Runtime(trained, validation, training.options)
    result = evaluate(
        runtime, validation, list(map(strongest_attack, budget.members)), budget.members, progress=progress
    )
    for finding in result.doubts:
        log.warning("The robust accuracy on the validation images is unreliable. %s", finding.text)
    for figures in (*same, *rows):
        figures |= accuracies("robust", result.robust(budget), validation.labels)
    for scores in same:
        scores |= {"val/reliable": result.reliable, "val/n_attacked": len(validation)}
    return trained
