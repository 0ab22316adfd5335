"""Seeing a training run through: snapshots, the time limit, MLflow's curves and a line now and then."""

import logging
import math
import time
from typing import TYPE_CHECKING, Any

from traso.callbacks import Progress
from traso.cli.output.terminal import percent
from traso.errors import InputError
from traso.runtime.team import Team
from traso.store.workspace.snapshots import Snapshot
from traso.training.loop import Training
from traso.training.rift import Rift

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

log = logging.getLogger(__name__)
_SECONDS_A_LINE = 5


class OutOfTimeError(Exception):
    pass


def until(deadline: float, progress: Progress, team: Team) -> Progress:
    """Training reports after every batch and every candidate, so that is where it can be stopped."""

    def report(job: str, done: float, total: float) -> None:
        progress(job, done, total)
        if done < total and any(team.gather(time.monotonic() > deadline)):
            raise OutOfTimeError

    return progress if deadline == math.inf else report


def see_through(
    step: "Step", training: Training | Rift, epochs: int, snapshot: Snapshot, saved: dict[str, Any]
) -> bool:
    """Go on from what was `saved`. Returns whether the run finished in time."""
    if saved:
        training.load_state_dict(saved["training"])
    if training.history:
        log.info("Resuming after epoch %d of %d.", len(training.history), epochs)
    for figures in training.history if saved.get("run_id") != step.tracker.run_id else ():
        step.tracker.log_metrics(figures, int(figures["epoch"]))

    def save() -> None:
        if step.team.is_main_process:
            snapshot.save({"run_id": step.tracker.run_id, "training": training.state_dict()})

    finished, last_line = True, time.monotonic()
    try:
        save()
        for figures in training:
            save()
            epoch, loss = int(figures["epoch"]), figures["train/loss"]
            step.tracker.log_metrics(figures, epoch)
            if epoch == epochs or time.monotonic() - last_line >= _SECONDS_A_LINE:
                accuracies = (percent(figures[f"val/{kind}_accuracy"]) for kind in ("clean", "robust"))
                log.info("Epoch %d of %d: loss %.3f, clean %s, PGD-10 %s.", epoch, epochs, loss, *accuracies)
                last_line = time.monotonic()
        if len(training.history) < epochs and training.checkpoints.stopped_early:
            save()
    except OutOfTimeError:
        if not training.checkpoints:
            first = "RiFT" if training.history else "one epoch"
            raise InputError(f"The time ran out before {first} was done. Repeat it, or raise --max-time.") from None
        log.warning(
            "The time ran out after %d of %d epochs. Repeat the command to go on.", len(training.history), epochs
        )
        finished = False
    finally:
        snapshot.wait()
    # The chosen checkpoint's figures come after the curve, so that they are the run's latest.
    step.last_epoch = len(training.history) + 1
    return finished
