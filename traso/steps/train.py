"""The step that trains a model."""

import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from traso.callbacks import Progress
from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.errors import FailedError, InputError, check_choice
from traso.models.classifier import Classifier, keep_seen_keys, seen_keys
from traso.models.examination import Examination
from traso.runtime import RuntimeOptions
from traso.runtime.team import Team
from traso.search.strategy import FoundStrategy, Search
from traso.steps.context import Context, Data, paired_runtime
from traso.steps.extra_data import extra_images
from traso.steps.request import Budgets
from traso.training.checkpoints import Checkpoints
from traso.training.conclusion import conclude
from traso.training.fine_tuning import Start, has_learnt
from traso.training.fresh import model_to_fine_tune
from traso.training.loop import Training, TrainingJob
from traso.training.pace import Clock
from traso.training.recipe import Recipe
from traso.training.rift import Rift, start_training
from traso.training.settings import given_strategy, recipe_for
from traso.training.validation import MOST_FOR_A_FLOOR, is_near_chance, training_images

log = logging.getLogger(__name__)
_FEWEST_TO_VALIDATE = 100
# Takes a run through its epochs. It gets the run, its recipe and the model that it starts from.
RunEpochs = Callable[[Training | Rift, Recipe, Any], object]


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # a copy of the one given, with the chosen checkpoint's weights
    checkpoint: str  # the name of that
    history: list[dict[str, float]]
    checkpoints: Checkpoints
    searches: list[Search]
    metrics: dict[str, float]  # of `model` on the validation images; its robust accuracy is the ensemble's
    recipe: Recipe
    examination: Examination
    features: dict[str, Tensor]  # of adversarial validation images, by epoch
    finished: bool  # False if the time ran out
    diverged: bool

    @property
    def keeps_floor(self) -> bool:
        """Whether the model has the clean accuracy that was asked for, if any was."""
        return self.metrics["val/clean_accuracy"] >= (self.recipe.min_clean_accuracy or 0)


class NotHardenedError(FailedError):
    """Fine-tuning ran to its end, and gained no robustness. `trained` is what it gave."""

    def __init__(self, message: str, trained: Trained) -> None:
        super().__init__(message)
        self.trained = trained


class _OutOfTimeError(Exception):
    pass


def train(
    model: nn.Module,
    data: Data,
    budgets: Budgets,
    settings: Mapping[str, Any],
    context: Context,
    clock: Clock,
    *,
    method: str = "traso",
    preset: str | None = None,
    checkpoint: str | None = None,
    fine_tune: bool | None = None,
    new_head: bool | None = None,
    validation: Images | None = None,
    extra_data: Data | None = None,
    label_model: nn.Module | None = None,
    max_time: float = math.inf,
    run_epochs: RunEpochs = lambda training, recipe, model: deque(training, 0),
) -> Trained:
    """Train a copy of the model, and choose its checkpoint. It stops when the `clock` passes `max_time`."""
    seed, options = context.seed, context.options
    start = (
        model_to_fine_tune(cast(Classifier, model), data, seed, new_head=new_head)
        if fine_tune and isinstance(data, Dataset)
        else model
    )
    settings = _with_defaults(settings, data, options)
    strategy = given_strategy(settings)
    union = budgets.union(model, [strategy.budget] if isinstance(strategy, FoundStrategy) else [])
    budget, *others = union.members
    fine_tuning = method != "rift" and has_learnt(model) if fine_tune is None else fine_tune
    recipe = recipe_for(start, budget, settings, method, preset, fine_tuning=fine_tuning)
    recipe = replace(recipe, other_threats=tuple(others))
    checkpoint = check_choice(checkpoint or recipe.checkpoints[0], recipe.checkpoints, "checkpoint")
    if not recipe.epochs and start is not model:
        raise InputError("RiFT needs a model that is trained on these classes. Fine-tune it by another `method` first.")
    if extra_data is None and (label_model is not None or settings.get("extra_share") is not None):
        raise InputError("`label_model` and `extra_share` are for `extra_data`, which was not given.")
    # A larger part would take in images that an earlier run has trained this model on.
    most = MOST_FOR_A_FLOOR if recipe.min_clean_accuracy and not len(seen_keys(model)) else None
    images, validation = training_images(start, data, validation, most)
    for threat in union.members:
        threat.check_fits(images.shape)
    if fine_tune and start is model:
        # Refused now, if the pairing is wrong: the weights would learn it.
        paired_runtime(model, data, images, context)

    held_out_keys = validation.keys
    if context.limit and not recipe.min_clean_accuracy:
        # Or a run on a few images would spend most of its time on validation.
        validation = validation.sample(max(_FEWEST_TO_VALIDATE, context.limit // 3), seed=0)
    sample, before = images.sample(context.limit, seed), None
    if fine_tuning and recipe.epochs:
        before = Start.of(
            start, sample, validation, union, options, as_it_is=preset == "paper", may_fit_head=new_head is not False
        )
        start = before.model
        if before.is_robust and settings.get("warm_up") is None and settings.get("clean_phase") is None:
            recipe = replace(recipe, warm_up=0.0, clean_phase=0.0)
    team = options.team if options else Team()
    job = TrainingJob(start, sample, validation, recipe, options, seed, _until(max_time, clock, context.progress, team))
    training: Training | Rift | None = None
    try:
        extra = None if extra_data is None else extra_images(extra_data, data, job, label_model)
        training = start_training(**vars(replace(job, extra=extra, clock=clock)))
        run_epochs(training, recipe, start)
        finished = not any(team.gather(clock() > max_time))
    except _OutOfTimeError:
        training, finished = _cut_off(training), False
    _check_full_size(training, fine_tuning=fine_tuning)

    trained = conclude(training, checkpoint, context.progress, in_time=finished)
    seen = [images.keys, held_out_keys, seen_keys(model), *([] if training.extra is None else [training.extra.keys])]
    keep_seen_keys(trained, torch.cat(seen).unique())
    if isinstance(trained, Classifier):
        trained.card = replace(trained.card, budget=union)
    scores = training.checkpoints[checkpoint].scores
    searches = [search.found_for(budget) for search in training.searches]
    result = Trained(
        trained, checkpoint, training.history, training.checkpoints, searches, scores,
        recipe, Examination.of(trained, validation), training.features, finished, training.diverged,
    )  # fmt: skip
    _check_outcome(result, before, validation)
    return result


def _with_defaults(settings: Mapping[str, Any], data: Data, options: RuntimeOptions | None) -> dict[str, Any]:
    """Add the settings that follow from the options and the data."""
    settings = {"batch_size": options and options.batch_size, **settings}
    if isinstance(data, Dataset):
        if settings.get("flips") is None and not data.flips:
            settings["flips"] = False
        if "train" not in data.splits:
            log.info("The data has no split, so a fifth is held out, and later steps test this model on it.")
    return settings


def _check_full_size(training: Training | Rift, *, fine_tuning: bool) -> None:
    if training.checkpoints.at_full_size:
        return
    too_soon = "The run ended before its attack had reached its full size"
    if fine_tuning:
        fix = "Lower `lr`" if training.diverged else "Repeat the command to go on, or use `time` to size the run"
        raise InputError(f"{too_soon}, so it gives no model. {fix}.")
    log.warning("%s, so these weights are only a stage on the way.", too_soon)


def _check_outcome(result: Trained, before: Start | None, validation: Images) -> None:
    # A floor may ask a robust model to give up robustness, and one that is missed is reported as that.
    traded = result.recipe.min_clean_accuracy and ((before and before.is_robust) or not result.keeps_floor)
    judged = result.finished and result.recipe.loss.make and not traded
    if before and judged and (shortfall := before.shortfall(result.metrics, validation)):
        raise NotHardenedError(shortfall, result)
    if is_near_chance(result.metrics, validation.labels):
        log.warning("The trained model is no better than chance. Try a lower `lr` or `eps`, or more `epochs`.")


def _until(max_time: float, clock: Clock, progress: Progress, team: Team) -> Progress:
    """Stop a run at its first report after the time is up. It reports after every batch and every candidate."""

    def report(job: str, done: float, total: float) -> None:
        progress(job, done, total)
        if done < total and any(team.gather(clock() > max_time)):
            raise _OutOfTimeError

    return progress if max_time == math.inf else report


def _cut_off(training: Training | Rift | None) -> Training | Rift:
    """Return a run whose time ran out, if it has a model to show."""
    if training is None or not training.checkpoints:
        first = "RiFT" if training and training.history else "one epoch"
        raise InputError(f"The time ran out before {first} was done. Repeat it, or raise `max_time`.")
    log.warning("The time ran out after %d epochs. Repeat the command to go on.", len(training.history))
    return training
