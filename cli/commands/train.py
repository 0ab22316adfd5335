"""`traso train`."""

import logging
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.cli.output.terminal import Table, percent
from traso.errors import InputError, check_choice

if TYPE_CHECKING:
    from traso.cli.framework.step import Step
    from traso.models.classifier import Classifier
    from traso.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)
_MODEL, _PARTS, _RECIPE, _SEARCH = "Model", "Method", "Recipe", options.SEARCH
_METHODS = "traso, standard, pgd-at, pgd-at-linear, trades, mart, fat, gairat, mail, rift or n-fgsm."
_SIZED = "By default sized to the run."


def _option(help_text: str, panel: str, *names: str) -> Any:
    return Option(*names, help=help_text, rich_help_panel=panel)


@step_command("train", writes="model", takes=("model", "data", "strategy"), shared=True)
def train(
    step: "Step",
    arch: Annotated[
        str | None, _option("A new model: any name that import-model takes. By default by image size.", _MODEL)
    ] = None,
    input_size: Annotated[
        str | None, Option(metavar="C,H,W", help="Of a new model. By default the data's.", rich_help_panel=_MODEL)
    ] = None,
    new_head: Annotated[
        bool | None,
        _option("Replace a given model's last layer. By default, for other classes.", _MODEL, "--new-head/--keep-head"),
    ] = None,
    method: Annotated[str, _option(_METHODS, _PARTS)] = "traso",
    checkpoint: Annotated[
        str, _option("The weights to pass on: sum, adv, final or early; for standard also clean.", _MODEL)
    ] = "sum",
    preset: Annotated[
        str | None, _option("paper: as published. common: one optimiser for every method.", _PARTS)
    ] = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
    attack_eps: Annotated[
        float | None, options.number_option("Of the training attack. By default the budget.", options.ATTACKS)
    ] = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    resume: Annotated[
        bool, _option("Start this run, go on in its MLflow run, or return its result.", options.RUNTIME, "--resume")
    ] = False,
    max_time: Annotated[
        str | None,
        Option(metavar="TIME", help="Stop after so long, such as 90s, 45m or 3h.", rich_help_panel=options.RUNTIME),
    ] = None,
    loss: Annotated[
        str | None, _option("ce, trades, mart, fat, gairat, mail, n-fgsm, clean or FILE.py:NAME.", _PARTS)
    ] = None,
    attack_schedule: Annotated[str | None, _option("fixed, linear or adaptive.", _PARTS)] = None,
    weight_averaging: Annotated[
        bool | None, _option("Keep a moving average.", _PARTS, "--weight-averaging/--no-weight-averaging")
    ] = None,
    awp: Annotated[
        float | None, options.number_option("Adversarial weight perturbation, such as 0.005.", _PARTS)
    ] = None,
    label_smoothing: Annotated[float | None, options.number_option("Such as 0.1.", _PARTS)] = None,
    warm_up: Annotated[
        float | None, options.number_option("The share of the run over which the attack grows.", _PARTS)
    ] = None,
    balance: Annotated[
        bool | None,
        _option("Rare classes count as much as common ones. On by default.", _PARTS, "--balance/--no-balance"),
    ] = None,
    epochs: Annotated[int | None, _option("30 by default.", _RECIPE)] = None,
    lr: Annotated[
        float | None, options.number_option("The peak rate: the method's, or a tenth to fine-tune.", _RECIPE)
    ] = None,
    schedule: Annotated[str | None, _option("cosine, one-cycle, lr1, lr2 or triangle.", _RECIPE)] = None,
    weight_decay: Annotated[float | None, options.number_option("By default the method's.", _RECIPE)] = None,
    augment: Annotated[bool, _option("Random shifts and flips.", _RECIPE)] = True,
    flips: Annotated[
        bool | None, _option("By default, where mirroring keeps the classes.", _RECIPE, "--flips/--no-flips")
    ] = None,
    search_every: Annotated[int | None, _option("Epochs between searches. By default 15% of the run.", _SEARCH)] = None,
    population: Annotated[int | None, _option(f"Strategies in a generation. {_SIZED}", _SEARCH)] = None,
    generations: Annotated[int | None, _option(f"Generations after the first. {_SIZED}", _SEARCH)] = None,
    probe_size: Annotated[int | None, _option(f"Images that score a strategy. {_SIZED}", _SEARCH)] = None,
    tolerance: Annotated[
        float | None, options.number_option("Stop when the best fitness moves less. 1e-4 in the paper.", _SEARCH)
    ] = None,
    early_stop: Annotated[
        bool | None,
        _option("Without it, keep the early checkpoint and train on.", _SEARCH, "--early-stop/--no-early-stop"),
    ] = None,
    engine: options.Engine = "pymoo",
    fitness_weights: options.FitnessWeights = None,
    eps_floor: options.EpsFloor = None,
) -> Outcome | None:
    """Train a new model, or fine-tune the one given, to resist attacks.

    Example: traso train --data cifar10 --arch resnet18 --method traso --eps 8/255
    """
    import torch

    from traso.cli.framework.training_run import see_through, until
    from traso.models.examination import Examination
    from traso.search.strategy import Strategy
    from traso.store.kinds.budgets import decode_budget
    from traso.store.kinds.model import encode_recipe, stored_size, write_model, write_training
    from traso.store.kinds.strategy import read_strategy, write_strategy
    from traso.threats.table import STANDARD, choose_budgets
    from traso.training.conclusion import conclude
    from traso.training.methods import make_recipe
    from traso.training.rift import start_training
    from traso.training.validation import training_images
    from traso.usercode import names_file, read_reference

    deadline = time.monotonic() + options.seconds(max_time)
    progress, inputs = until(deadline, step.progress, step.team), step.inputs
    model, fine_tuning = _starting_model(step, arch, input_size, new_head)
    strategies = inputs.resolver.given("strategy") if method not in ("standard", "rift") else []
    known = [decode_budget(strategy.settings["budget"]) for strategy in strategies] or [model.card.budget or STANDARD]
    (budget,) = choose_budgets([] if eps is None else [eps], norm, known)
    strategy = read_strategy(inputs.use(strategies[-1]), budget) if strategies else None
    if (attack_eps, step_size, steps) != (None, None, None):
        strategy = (strategy or Strategy.standard(budget)).told(attack_eps, step_size, steps)
        if method == "traso" and attack_schedule is None:
            log.info(
                "The attack is given, so there is no search. To start one from it, add --attack-schedule adaptive."
            )
            attack_schedule = "fixed"
    recipe = make_recipe(
        method, preset, fine_tuning=fine_tuning, budget=budget, loss=loss, attack_schedule=attack_schedule,
        strategy=strategy, label_smoothing=label_smoothing, weight_averaging=weight_averaging, awp=awp,
        warm_up=warm_up, balance=balance,
        epochs=epochs, batch_size=step.options.batch_size, lr=lr, schedule=schedule, weight_decay=weight_decay,
        augment=augment, flips=False if flips is None and not inputs.dataset.flips else flips,
        search_every=search_every, population=population, generations=generations, probe_size=probe_size,
        tolerance=tolerance, early_stop=early_stop,
    )  # fmt: skip
    recipe = replace(recipe, rules=recipe.rules.told(options.numbers(fitness_weights), eps_floor, engine))
    check_choice(checkpoint, recipe.checkpoints, "checkpoint")
    of_search = (search_every, population, generations, probe_size, tolerance, fitness_weights, eps_floor)
    if recipe.attack_schedule != "adaptive" and any(value is not None for value in of_search):
        log.warning("This run has no search, so its options do nothing. --attack-schedule adaptive adds one.")
    if not recipe.epochs and model.card.classes != inputs.model.card.classes:
        raise InputError(
            "RiFT needs a model that is trained on these classes. Fine-tune it with another --method first."
        )
    images, validation = training_images(model, inputs.dataset)
    if fine_tuning and model is inputs.model:
        # Refused now, if the pairing is wrong: the weights would learn it.
        step.runtime(images)
    seen = [images.keys, validation.keys, *([inputs.model_artifact.keys("seen_keys")] if fine_tuning else [])]
    if "train" not in inputs.dataset.splits:
        log.info("The data has no split, so a fifth is held out, and later steps test this model on it.")

    settings = encode_recipe(recipe)
    of_source = [read_reference(arch)[0].fingerprint] if arch and names_file(arch) else []
    snapshot = step.snapshot(repr(model.card), settings, *model.card.neighbours.values(), *of_source)
    saved = step.team.broadcast(snapshot.load() if step.team.is_main_process else {})
    if resume:
        step.begin(saved.get("run_id"))
    step.name_run(f"{method} at {budget}, seed {step.seed}" + ("" if fine_tuning else f", {model.card.architecture}"))
    # A snapshot has the weights, their average, the momentum and the checkpoints, and is written beside the last.
    step.reserve(4 * stored_size(model), meanwhile=14 * stored_size(model))
    images = images.sample(step.limit, step.seed)
    training = start_training(
        model, images, validation, recipe, options=step.options, seed=step.seed, progress=progress
    )
    finished = see_through(step, training, recipe.all_epochs, snapshot, saved)
    finished = finished and not any(step.team.gather(time.monotonic() > deadline))
    trained = conclude(training, checkpoint, model, validation, budget, step.options, step.progress, in_time=finished)
    if not step.team.is_main_process:
        return None

    best = training.checkpoints[checkpoint]
    if best.scores["val/balanced_clean_accuracy"] <= 0.02 + 1 / len(validation.labels.unique()):
        log.warning("The trained model is no better than chance. Try a lower --lr or --eps, or more --epochs.")
    with step.output("model") as writer:
        card, examination = replace(model.card, budget=budget), Examination.of(trained, validation)
        write_model(writer, card, best.weights, examination, torch.cat(seen).unique())
        write_training(writer, training, checkpoint)
        writer.settings["recipe"] = settings
    if training.searches:
        with step.output("strategy", label="strategy") as writer:
            write_strategy(writer, training.searches, budget)
    if finished and not resume:
        snapshot.discard()
    metrics: dict[str, float] = {"epochs": len(training.history), "finished": finished, "diverged": training.diverged}
    metrics |= {"checkpoint_epoch": best.epoch, **best.scores}
    return Outcome(metrics, [_checkpoint_table(training.checkpoints, checkpoint, str(budget), finished)])


def _starting_model(
    step: "Step", arch: str | None, input_size: str | None, new_head: bool | None
) -> tuple["Classifier", bool]:
    """The model, and whether it is one to fine-tune."""
    from traso.store import trust
    from traso.training.fresh import default_architecture, fresh_model, model_to_fine_tune

    inputs = step.inputs
    if arch and inputs.resolver.is_named("model"):
        raise InputError("Give --arch for a new model or --model to fine-tune one, not both.")
    if not arch and inputs.resolver.given("model"):
        if input_size:
            raise InputError("A model keeps its input size when it is fine-tuned. Set it with import-model.")
        log.info("Fine-tuning %s. For a new model, give --arch.", inputs.model_artifact.name)
        return model_to_fine_tune(inputs.model, inputs.dataset, step.seed, new_head=new_head), True
    spec = arch or default_architecture(inputs.dataset)
    model, source = fresh_model(spec, inputs.dataset, options.shape(input_size), step.seed)
    if source:
        trust.remember(source)
    return model, False


def _checkpoint_table(checkpoints: "Checkpoints", chosen: str, budget: str, finished: bool) -> Table:
    rows = []
    for name, kept in checkpoints.items():
        clean, pgd, robust = (percent(kept.scores[f"val/{kind}_accuracy"]) for kind in ("clean", "pgd", "robust"))
        if not finished or "val/reliable" not in kept.scores:
            robust = ""
        elif not kept.scores["val/reliable"]:
            robust = f"{robust}, unreliable"
        rows.append([f"{name} (passed on)" if name == chosen else name, kept.epoch, clean, pgd, robust])
    return Table(f"Checkpoints, on validation images at {budget}", ["", "epoch", "clean", "PGD-10", "ensemble"], rows)
