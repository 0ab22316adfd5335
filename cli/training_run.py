"""Seeing a training run through: snapshots, the time limit, MLflow's curves and a line now and then."""

import logging
import time
from typing import TYPE_CHECKING, Any

from traso.callbacks import Progress
from traso.cli.terminal import percent
from traso.errors import InputError
from traso.store.snapshots import Snapshot
from traso.training.loop import Training

if TYPE_CHECKING:
    from traso.cli.step import Step

log = logging.getLogger(__name__)
_SECONDS_A_LINE = 5


class OutOfTimeError(Exception):
    pass


def until(deadline: float, progress: Progress) -> Progress:
    """Training reports after every batch and every candidate, so that is where it can be stopped."""

    def report(job: str, done: float, total: float) -> None:
        progress(job, done, total)
        if time.monotonic() > deadline and done < total:
            raise OutOfTimeError

    return report


def see_through(step: "Step", training: Training, epochs: int, snapshot: Snapshot, saved: dict[str, Any]) -> bool:
    """Go on from what was `saved`. Returns whether the run finished in time."""
    if saved:
        training.load_state_dict(saved["training"])
    if training.history:
        log.info("Resuming after epoch %d of %d.", len(training.history), epochs)
    for figures in training.history if saved.get("run_id") != step.tracker.run_id else ():
        step.tracker.log_metrics(figures, int(figures["epoch"]))

    def save() -> None:
        snapshot.save({"run_id": step.tracker.run_id, "training": training.state_dict()})

    save()
    finished, last_line = True, time.monotonic()
    try:
        for figures in training:
            save()
            epoch, loss = int(figures["epoch"]), figures["train/loss"]
            step.tracker.log_metrics(figures, epoch)
            if epoch == epochs or time.monotonic() - last_line >= _SECONDS_A_LINE:
                accuracies = (percent(figures[f"val/{kind}_accuracy"]) for kind in ("clean", "robust"))
                log.info("Epoch %d of %d: loss %.3f, clean %s, PGD-10 %s.", epoch, epochs, loss, *accuracies)
                last_line = time.monotonic()
    except OutOfTimeError:
        if not training.history:
            raise InputError("The time ran out before one epoch was done. Raise --max-time.") from None
        log.warning(
            "The time ran out after %d of %d epochs. Repeat the command to go on.", len(training.history), epochs
        )
        finished = False
    # The chosen checkpoint's figures come after the curve, so that they are the run's latest.
    step.last_epoch = len(training.history) + 1
    return finished
