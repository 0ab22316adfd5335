"""`traso train`."""

import logging
import time
from typing import TYPE_CHECKING, Annotated, cast

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.cli.output.terminal import Table, percent
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.models.classifier import Classifier
    from traso.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)
_MODEL, _PARTS, _RECIPE, _SEARCH = "Model", "Method", "Recipe", options.SEARCH
_METHODS = "traso, standard, pgd-at, pgd-at-linear, trades, mart, fat, gairat, mail, rift or n-fgsm."
_NEW_HEAD = "Replace a given model's last layer. By default, for other classes."
_SIZED = "By default sized to the run."
# The options that go to the step as they are.
_SETTINGS = (
    "attack_eps", "steps", "step_size", "loss", "attack_schedule", "weight_averaging", "awp", "label_smoothing",
    "warm_up", "balance", "epochs", "lr", "schedule", "weight_decay", "augment", "flips", "search_every", "population",
    "generations", "probe_size", "tolerance", "early_stop", "engine", "eps_floor",
)  # fmt: skip


@step_command("train", writes="model", takes=("model", "data", "strategy"), shared=True)
def command(
    step: Step,
    arch: Annotated[
        str | None, option("A new model: any name that import-model takes. By default by image size.", _MODEL)
    ] = None,
    input_size: Annotated[str | None, option("Of a new model. By default the data's.", _MODEL, "C,H,W")] = None,
    new_head: Annotated[bool | None, option(_NEW_HEAD, _MODEL, name="--new-head/--keep-head")] = None,
    method: Annotated[str, option(_METHODS, _PARTS)] = "traso",
    checkpoint: Annotated[
        str, option("The weights to pass on: sum, adv, final or early; for standard also clean.", _MODEL)
    ] = "sum",
    preset: Annotated[
        str | None, option("paper: as published. common: one optimiser for every method.", _PARTS)
    ] = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
    attack_eps: Annotated[
        float | None, number_option("Of the training attack. By default the budget.", options.ATTACKS)
    ] = None,
    steps: options.Steps = None,
    step_size: options.StepSize = None,
    resume: Annotated[
        bool, option("Start this run, go on in its MLflow run, or return its result.", options.RUNTIME, name="--resume")
    ] = False,
    max_time: Annotated[
        str | None, option("Stop after so long, such as 90s, 45m or 3h.", options.RUNTIME, "TIME")
    ] = None,
    loss: Annotated[
        str | None, option("ce, trades, mart, fat, gairat, mail, n-fgsm, clean or FILE.py:NAME.", _PARTS)
    ] = None,
    param: Annotated[list[str] | None, option("A setting of the loss: beta=3.", _PARTS, "KEY=VALUE")] = None,
    attack_schedule: Annotated[str | None, option("fixed, linear or adaptive.", _PARTS)] = None,
    weight_averaging: Annotated[bool | None, option("Keep a moving average.", _PARTS)] = None,
    awp: Annotated[float | None, number_option("Adversarial weight perturbation, such as 0.005.", _PARTS)] = None,
    label_smoothing: Annotated[float | None, number_option("Such as 0.1.", _PARTS)] = None,
    warm_up: Annotated[float | None, number_option("The share of the run over which the attack grows.", _PARTS)] = None,
    balance: Annotated[bool | None, option("Rare classes count as much as common ones. On by default.", _PARTS)] = None,
    epochs: Annotated[int | None, option("30 by default.", _RECIPE)] = None,
    lr: Annotated[float | None, number_option("The peak rate: the method's, or a tenth to fine-tune.", _RECIPE)] = None,
    schedule: Annotated[str | None, option("cosine, one-cycle, lr1, lr2 or triangle.", _RECIPE)] = None,
    weight_decay: Annotated[float | None, number_option("By default the method's.", _RECIPE)] = None,
    augment: Annotated[bool, option("Random shifts and flips.", _RECIPE)] = True,
    flips: Annotated[bool | None, option("By default, where mirroring keeps the classes.", _RECIPE)] = None,
    search_every: Annotated[int | None, option("Epochs between searches. By default 15% of the run.", _SEARCH)] = None,
    population: Annotated[int | None, option(f"Strategies in a generation. {_SIZED}", _SEARCH)] = None,
    generations: Annotated[int | None, option(f"Generations after the first. {_SIZED}", _SEARCH)] = None,
    probe_size: Annotated[int | None, option(f"Images that score a strategy. {_SIZED}", _SEARCH)] = None,
    tolerance: Annotated[
        float | None, number_option("Stop when the best fitness moves less. 1e-4 in the paper.", _SEARCH)
    ] = None,
    early_stop: Annotated[bool | None, option("Without it, keep the early checkpoint and train on.", _SEARCH)] = None,
    engine: options.Engine = "pymoo",
    fitness_weights: options.FitnessWeights = None,
    eps_floor: options.EpsFloor = None,
) -> Outcome | None:
    """Train a new model, or fine-tune the one given, to resist attacks.

    Example: traso train --data cifar10 --arch resnet18 --method traso --eps 8/255
    """
    from traso.cli.framework.resuming import ResumableEpochs
    from traso.models.classifier import seen_keys
    from traso.steps.request import Budgets
    from traso.steps.train import train
    from traso.store.kinds.model import encode_recipe, write_model, write_training
    from traso.store.kinds.strategy import read_strategy, write_strategy
    from traso.usercode import names_file, read_reference

    deadline, inputs = time.monotonic() + options.seconds(max_time), step.inputs
    model, fine_tune = _starting_model(step, arch, input_size)
    dataset, strategies = inputs.dataset, inputs.resolver.given("strategy")
    # These two methods have no use for the strategy that a pipe may hold.
    strategy = read_strategy(inputs.use(strategies[-1])) if strategies and method not in ("standard", "rift") else None
    settings = {name: step.asked.values[name] for name in _SETTINGS}
    settings |= {"strategy": strategy, "fitness_weights": options.numbers(fitness_weights) or None}
    settings["loss_settings"] = options.attack_settings(param)
    sources = [read_reference(arch)[0].fingerprint] if arch and names_file(arch) else []
    run_epochs = ResumableEpochs(step, sources, fine_tuning=fine_tune)
    trained = train(
        model, dataset, Budgets([] if eps is None else [eps], norm), settings, step, method=method, preset=preset,
        checkpoint=checkpoint, fine_tune=fine_tune, new_head=new_head, deadline=deadline, run_epochs=run_epochs,
    )  # fmt: skip
    if not step.team.is_main_process:
        return None

    best, budget, card = trained.checkpoints[checkpoint], trained.recipe.budget, cast("Classifier", trained.model).card
    with step.output("model") as writer:
        write_model(writer, card, best.weights, trained.examination, seen_keys(trained.model))
        write_training(writer, trained, checkpoint)
        writer.settings["recipe"] = encode_recipe(trained.recipe)
    if trained.searches:
        with step.output("strategy", label="strategy") as writer:
            write_strategy(writer, trained.searches, budget)
    if trained.finished and not resume:
        run_epochs.snapshot.discard()
    # The chosen checkpoint's figures come after the curve, so that they are the run's latest.
    step.last_epoch = len(trained.history) + 1
    metrics = {"epochs": len(trained.history), "finished": trained.finished, "diverged": trained.diverged}
    table = _checkpoint_table(trained.checkpoints, checkpoint, str(budget), trained.finished)
    return Outcome({**metrics, "checkpoint_epoch": best.epoch, **best.scores}, [table])


def _starting_model(step: Step, arch: str | None, input_size: str | None) -> tuple["Classifier", bool]:
    """Load or build the model, and say whether it is one to fine-tune."""
    from traso.store import trust
    from traso.training.fresh import default_architecture, fresh_model

    inputs = step.inputs
    if arch and inputs.resolver.is_named("model"):
        raise InputError("Give --arch for a new model or --model to fine-tune one, not both.")
    if not arch and inputs.resolver.given("model"):
        if input_size:
            raise InputError("A model keeps its input size when it is fine-tuned. Set it with import-model.")
        log.info("Fine-tuning %s. For a new model, give --arch.", inputs.model_artifact.name)
        return inputs.model, True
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
    header = ["", "epoch", "clean", "PGD-10", "final attack"]
    return Table(f"Checkpoints, on validation images at {budget}", header, rows)
