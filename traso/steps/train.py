"""The step that trains a model."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from traso.attacks.methods import strongest_attack
from traso.callbacks import Progress
from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.errors import InputError, check_choice
from traso.evaluation.run import evaluate
from traso.models.classifier import Classifier, keep_seen_keys, seen_keys
from traso.models.copying import copy_model
from traso.models.examination import Examination
from traso.runtime import Runtime
from traso.runtime.team import Team
from traso.search.strategy import FoundStrategy, Search, Strategy
from traso.sizes import parse_number
from traso.steps.context import Context, Data, paired_runtime
from traso.steps.request import Budgets
from traso.training.checkpoints import Checkpoints
from traso.training.fresh import model_to_fine_tune
from traso.training.loop import Training
from traso.training.methods import make_recipe, setting_names
from traso.training.recipe import Recipe
from traso.training.rift import Rift, start_training
from traso.training.validation import accuracies, training_images

log = logging.getLogger(__name__)
# Takes a run through its epochs. It gets the run, its recipe and the model that it starts from.
RunEpochs = Callable[[Training | Rift, Recipe, Any], object]
# Settings that are no fields of a `Recipe`.
_OF_ATTACK, _OF_RULES = ("attack_eps", "step_size", "steps"), ("fitness_weights", "eps_floor", "engine")
_OF_SEARCH = {"search_every", "population", "generations", "probe_size", "tolerance", "fitness_weights", "eps_floor"}


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # a copy of the one given, with the chosen checkpoint's weights
    history: list[dict[str, float]]
    checkpoints: Checkpoints
    searches: list[Search]
    metrics: dict[str, float]  # of `model` on the validation images; its robust accuracy is the ensemble's
    recipe: Recipe
    examination: Examination
    features: dict[str, Tensor]  # of adversarial validation images, by epoch
    finished: bool  # False if the time ran out
    diverged: bool


class _OutOfTimeError(Exception):
    pass


def train(
    model: nn.Module,
    data: Data,
    budgets: Budgets,
    settings: Mapping[str, Any],
    context: Context,
    *,
    method: str = "traso",
    preset: str | None = None,
    checkpoint: str = "sum",
    fine_tune: bool = False,
    new_head: bool | None = None,
    validation: Images | None = None,
    deadline: float = math.inf,
    run_epochs: RunEpochs = lambda training, recipe, model: deque(training, 0),
) -> Trained:
    """Train a copy of the model, and choose its checkpoint. It stops at the `deadline`, on the monotonic clock."""
    start, seed, options = model, context.seed, context.options
    settings = {"batch_size": options and options.batch_size, **settings}
    if isinstance(data, Dataset):
        if fine_tune:
            start = model_to_fine_tune(cast(Classifier, model), data, seed, new_head=new_head)
        if settings.get("flips") is None and not data.flips:
            settings["flips"] = False
        if "train" not in data.splits:
            log.info("The data has no split, so a fifth is held out, and later steps test this model on it.")
    recipe = _recipe(model, budgets, settings, method, preset, fine_tune)
    check_choice(checkpoint, recipe.checkpoints, "checkpoint")
    if not recipe.epochs and start is not model:
        raise InputError("RiFT needs a model that is trained on these classes. Fine-tune it by another `method` first.")
    images, validation = training_images(start, data, validation)
    if fine_tune and start is model:
        # Refused now, if the pairing is wrong: the weights would learn it.
        paired_runtime(model, data, images, context)

    team = options.team if options else Team()
    progress, sample = _until(deadline, context.progress, team), images.sample(context.limit, seed)
    training = start_training(start, sample, validation, recipe, options=options, seed=seed, progress=progress)
    try:
        run_epochs(training, recipe, start)
        finished = not any(team.gather(time.monotonic() > deadline))
    except _OutOfTimeError:
        if not training.checkpoints:
            first = "RiFT" if training.history else "one epoch"
            raise InputError(f"The time ran out before {first} was done. Repeat it, or raise `max_time`.") from None
        done, finished = len(training.history), False
        log.warning("The time ran out after %d of %d epochs. Repeat the command to go on.", done, recipe.all_epochs)

    trained = _conclude(training, checkpoint, context.progress, in_time=finished)
    keep_seen_keys(trained, torch.cat([images.keys, validation.keys, seen_keys(model)]).unique())
    if isinstance(trained, Classifier):
        trained.card = replace(trained.card, budget=recipe.budget)
    scores = training.checkpoints[checkpoint].scores
    if scores["val/balanced_clean_accuracy"] <= 0.02 + 1 / len(validation.labels.unique()):
        log.warning("The trained model is no better than chance. Try a lower `lr` or `eps`, or more `epochs`.")
    searches = [search.found_for(recipe.budget) for search in training.searches]
    return Trained(
        trained, training.history, training.checkpoints, searches, scores,
        recipe, Examination.of(trained, validation), training.features, finished, training.diverged,
    )  # fmt: skip


def _recipe(
    model: nn.Module, budgets: Budgets, settings: Mapping[str, Any], method: str, preset: str | None, fine_tune: bool
) -> Recipe:
    """Settle the budget, the training attack and the search. A strategy is scaled to the run's budget."""
    for key in settings:
        check_choice(key, [*setting_names(method, settings.get("loss")), *_OF_ATTACK, *_OF_RULES], "setting")
    given = {key: value for key, value in settings.items() if value is not None}
    has_search_settings = not _OF_SEARCH.isdisjoint(given)
    attack, (weights, eps_floor, engine) = ([given.pop(key, None) for key in keys] for keys in (_OF_ATTACK, _OF_RULES))
    attack = [parse_number(value) if isinstance(value, str) else value for value in attack]
    if not isinstance(strategy := given.pop("strategy", None), Search | Strategy | None):
        raise InputError(
            "`strategy` takes what optimize_strategy returned. For an attack of your choice, give `steps`."
        )
    strategy = strategy.best if isinstance(strategy, Search) else strategy
    if isinstance(strategy, FoundStrategy):
        budget = budgets.one(model, [strategy.budget])
        strategy = strategy.scaled_to(budget)
    else:
        budget = budgets.one(model)
    if any(value is not None for value in attack):
        strategy = (strategy or Strategy.standard(budget)).told(*attack)
        if method == "traso" and "attack_schedule" not in given:
            log.info("The attack is given, so there is no search. `attack_schedule` adaptive starts one from it.")
            given["attack_schedule"] = "fixed"
    recipe = make_recipe(method, preset, fine_tuning=fine_tune, budget=budget, strategy=strategy, **given)
    if has_search_settings and recipe.attack_schedule != "adaptive":
        log.warning("This run has no search, so its options do nothing. `attack_schedule` adaptive adds one.")
    return replace(recipe, rules=recipe.rules.told(weights or (), eps_floor, engine or recipe.rules.engine))


def _until(deadline: float, progress: Progress, team: Team) -> Progress:
    """Stop a run at its first report after the deadline. It reports after every batch and every candidate."""

    def report(job: str, done: float, total: float) -> None:
        progress(job, done, total)
        if done < total and any(team.gather(time.monotonic() > deadline)):
            raise _OutOfTimeError

    return progress if deadline == math.inf else report


def _conclude(training: Training | Rift, checkpoint: str, progress: Progress, *, in_time: bool) -> nn.Module:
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
    validation, budget = training.validation, training.recipe.budget
    runtime = Runtime(trained, validation, training.options)
    result = evaluate(runtime, validation, [strongest_attack(budget)], [budget], progress=progress)
    for finding in result.doubts:
        log.warning("The robust accuracy on the validation images is unreliable. %s", finding.text)
    for figures in (*same, *rows):
        figures |= accuracies("robust", result.robust(budget), validation.labels)
    for scores in same:
        scores["val/reliable"] = result.reliable
    return trained
