"""Runs a training's epochs for the command: snapshots, MLflow's curves and a line now and then."""

import logging
import time
from collections.abc import Sequence

from traso.cli.framework.step import Step
from traso.cli.output.terminal import percent
from traso.models.classifier import Classifier
from traso.store.kinds.model import encode_recipe, stored_size
from traso.training.loop import Training
from traso.training.recipe import Recipe
from traso.training.rift import Rift

log = logging.getLogger(__name__)
_SECONDS_A_LINE = 5


class ResumableEpochs:
    """Goes on from the snapshot of the same job, and keeps one after each epoch."""

    def __init__(self, step: Step, sources: Sequence[str], *, fine_tuning: bool) -> None:
        # `sources` are the fingerprints of the files that build a new model, and of any extra data and its labeller.
        self._step, self._sources, self._fine_tuning = step, sources, fine_tuning

    def __call__(self, training: Training | Rift, recipe: Recipe, model: Classifier) -> None:
        step, card = self._step, model.card
        of_all = "" if recipe.time else f" of {recipe.all_epochs}"
        self.snapshot = step.snapshot(repr(card), encode_recipe(recipe), *card.neighbours.values(), *self._sources)
        saved = step.team.broadcast(self.snapshot.load() if step.team.is_main_process else {})
        if step.asked.values["resume"]:
            step.begin(saved.get("run_id"))
        title = f"{recipe.method} at {recipe.union}, seed {step.seed}"
        step.name_run(title if self._fine_tuning else f"{title}, {card.architecture}")
        # A snapshot has the weights, their average, the momentum and the checkpoints, and is written beside the last.
        step.reserve(4 * stored_size(model), meanwhile=18 * stored_size(model))
        if saved:
            training.load_state_dict(saved["training"])
        if training.history:
            log.info("Resuming after epoch %d%s.", len(training.history), of_all)
        if saved.get("run_id") != step.tracker.run_id:
            for figures in training.history:
                step.tracker.log_metrics(figures, int(figures["epoch"]))
        last_line = time.monotonic()
        try:
            self._save(training)
            for figures in training:
                self._save(training)
                epoch, loss = int(figures["epoch"]), figures["train/loss"]
                step.tracker.log_metrics(figures, epoch)
                if epoch == recipe.all_epochs or time.monotonic() - last_line >= _SECONDS_A_LINE:
                    accuracies = (percent(figures[f"val/{kind}_accuracy"]) for kind in ("clean", "robust"))
                    log.info("Epoch %d%s: loss %.3f, clean %s, PGD-10 %s.", epoch, of_all, loss, *accuracies)
                    last_line = time.monotonic()
            if recipe.early_stop and training.checkpoints.stopped_early:
                self._save(training)
        finally:
            self.snapshot.wait()

    def _save(self, training: Training | Rift) -> None:
        if self._step.team.is_main_process:
            self.snapshot.save({"run_id": self._step.tracker.run_id, "training": training.state_dict()})
