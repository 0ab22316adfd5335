"""`traso train`."""

import logging
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table, percent
from traso.errors import InputError, check_choice, look_up

if TYPE_CHECKING:
    from traso.cli.step import Step
    from traso.models.classifier import Classifier
    from traso.training.loop import Training

log = logging.getLogger(__name__)
_RECIPE, _SEARCH = "Recipe", "Search (--method traso)"
_SECONDS_A_LINE = 5
_SIZED = "By default sized so that searching takes about a tenth of the run."


def _option(help_text: str, panel: str, *names: str) -> Any:
    return Option(*names, help=help_text, rich_help_panel=panel)


@step_command("train", writes="model", takes=("model", "data", "strategy"))
def train(
    step: "Step",
    arch: Annotated[
        str | None, Option(help="A new model: any name that import-model takes. By default by image size.")
    ] = None,
    input_size: Annotated[str | None, Option(metavar="C,H,W", help="Of a new model. By default the data's.")] = None,
    method: Annotated[str, Option(help="traso, pgd-at or standard.")] = "traso",
    checkpoint: Annotated[str, Option(help="The weights to pass on: sum, adv, final or early.")] = "sum",
    preset: Annotated[str | None, Option(help="paper: the published epochs, schedule and search size.")] = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
    epochs: Annotated[int | None, _option("30 by default.", _RECIPE)] = None,
    lr: Annotated[float | None, options.number_option("The peak rate: 0.1, or 0.01 to fine-tune.", _RECIPE)] = None,
    schedule: Annotated[str | None, _option("cosine (the default), one-cycle, lr1 or lr2.", _RECIPE)] = None,
    weight_decay: Annotated[float | None, options.number_option("5e-4 by default.", _RECIPE)] = None,
    augment: Annotated[bool, _option("Random shifts and flips.", _RECIPE)] = True,
    flips: Annotated[
        bool | None, _option("On by default, except for digits and mnist.", _RECIPE, "--flips/--no-flips")
    ] = None,
    search_every: Annotated[int | None, _option("Epochs between searches. By default 15% of the run.", _SEARCH)] = None,
    population: Annotated[int | None, _option(_SIZED, _SEARCH)] = None,
    generations: Annotated[int | None, _option(_SIZED, _SEARCH)] = None,
    probe_size: Annotated[int | None, _option(_SIZED, _SEARCH)] = None,
    tolerance: Annotated[
        float | None, options.number_option("Stop when the best fitness moves less. 1e-4 by default.", _SEARCH)
    ] = None,
    early_stop: Annotated[bool, _option("Without it, keep the early checkpoint and train on.", _SEARCH)] = True,
) -> Outcome:
    """Train a new model, or fine-tune the one given, to resist attacks.

    Example: traso train --data cifar10 --arch resnet18 --method traso --eps 8/255
    """
    import torch

    from traso.budget import Budget, choose_budgets
    from traso.store.budgets import decode_budget, encode_budget
    from traso.store.model import read_seen_keys, write_model, write_training
    from traso.store.strategy import read_strategy, write_strategy
    from traso.training.loop import Training
    from traso.training.recipe import CHECKPOINTS, PRESETS, Recipe
    from traso.training.validation import training_images

    check_choice(checkpoint, CHECKPOINTS, "checkpoint")
    inputs = step.inputs
    model, fine_tuning = _starting_model(step, arch, input_size)
    strategies = inputs.resolver.given("strategy") if method != "standard" else []
    known = [decode_budget(strategy.settings["budget"]) for strategy in strategies] or [model.card.budget or Budget()]
    (budget,) = choose_budgets([] if eps is None else [eps], norm, known)
    chosen: dict[str, Any] = {"epochs": epochs, "lr": lr, "schedule": schedule, "weight_decay": weight_decay}
    chosen |= {"search_every": search_every, "population": population, "generations": generations}
    chosen |= {"probe_size": probe_size, "tolerance": tolerance, "flips": flips, "batch_size": step.options.batch_size}
    settings: dict[str, Any] = {"flips": inputs.dataset.flips} | ({"lr": 0.01} if fine_tuning else {})
    settings |= look_up(preset, PRESETS, "preset") if preset else {}
    settings |= {key: value for key, value in chosen.items() if value is not None}
    start = read_strategy(inputs.use(strategies[-1]), budget) if strategies else None
    recipe = Recipe(method, budget, augment=augment, early_stop=early_stop, strategy=start, **settings)

    images, validation = training_images(model, inputs.dataset)
    seen = [images.keys, validation.keys, *([read_seen_keys(inputs.model_artifact)] if fine_tuning else [])]
    if "train" not in inputs.dataset.splits:
        log.info("The data has no split, so a fifth is held out, and later steps test this model on it.")
    images = images.sample(step.limit, step.seed)
    training = Training(model, images, validation, recipe, options=step.options, seed=step.seed, progress=step.progress)
    _follow(step, training, recipe.epochs)

    best = training.checkpoints[checkpoint]
    with step.output("model") as writer:
        write_model(writer, replace(model.card, budget=budget), best.weights, torch.cat(seen).unique())
        write_training(writer, training.checkpoints, checkpoint, training.history)
        writer.settings["recipe"] = asdict(recipe) | {"budget": encode_budget(budget)}
    if training.searches:
        with step.output("strategy", label="strategy") as writer:
            write_strategy(writer, training.searches, budget)
    metrics = {"epochs": len(training.history), "checkpoint_epoch": best.epoch, **best.scores}
    return Outcome(metrics, [_checkpoint_table(training, checkpoint, f"PGD-10, {budget}")])


def _starting_model(step: "Step", arch: str | None, input_size: str | None) -> tuple["Classifier", bool]:
    """The model, and whether it is one to fine-tune."""
    from traso.store import trust
    from traso.training.fresh import default_architecture, fresh_model

    inputs = step.inputs
    if arch and inputs.resolver.is_named("model"):
        raise InputError("Give --arch for a new model or --model to fine-tune one, not both.")
    if not arch and inputs.resolver.given("model"):
        if input_size:
            raise InputError("A model keeps its input size when it is fine-tuned. Set it with import-model.")
        return inputs.model, True
    spec = arch or default_architecture(inputs.dataset)
    model, source = fresh_model(spec, inputs.dataset, options.shape(input_size), step.seed)
    if source:
        trust.remember(source)
    return model, False


def _follow(step: "Step", training: "Training", epochs: int) -> None:
    last_line = time.monotonic()
    for figures in training:
        epoch = int(figures["epoch"])
        step.tracker.log_metrics(figures, epoch)
        # The chosen checkpoint's figures come after the curve, so that they are the run's latest.
        step.last_epoch = epoch + 1
        if epoch < epochs and time.monotonic() - last_line < _SECONDS_A_LINE:
            continue
        last_line = time.monotonic()
        accuracies = (percent(figures[f"val/{kind}_accuracy"]) for kind in ("clean", "robust"))
        log.info("Epoch %d of %d: loss %.3f, clean %s, PGD-10 %s.", epoch, epochs, figures["train/loss"], *accuracies)


def _checkpoint_table(training: "Training", chosen: str, attack: str) -> Table:
    rows = [
        [name + " (passed on)" * (name == chosen), kept.epoch]
        + [percent(kept.scores[f"val/{kind}_accuracy"]) for kind in ("clean", "robust")]
        for name, kept in training.checkpoints.items()
    ]
    return Table("Checkpoints, on validation images", ["", "epoch", "clean", attack], rows)
