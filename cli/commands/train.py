"""`traso train`."""

import logging
from typing import TYPE_CHECKING, Annotated, cast

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.cli.output.terminal import Table, percent
from traso.errors import FailedError, InputError

if TYPE_CHECKING:
    from traso.models.classifier import Classifier
    from traso.steps.train import Trained

log = logging.getLogger(__name__)
_MODEL, _PARTS, _RECIPE, _EXTRA, _SEARCH = "Model", "Method", "Recipe", "Extra data", options.SEARCH
_METHODS = "traso, standard, pgd-at, pgd-at-linear, trades, dajat, mart, fat, gairat, mail, rift or n-fgsm."
_NEW_HEAD = "Replace a given model's last layer. By default, for other classes."
_SIZED = "By default sized to the run."
# The options that go to the step as they are.
_SETTINGS = (
    "attack_eps", "steps", "step_size", "loss", "attack_schedule", "weight_averaging", "awp", "label_smoothing",
    "warm_up", "balance", "epochs", "lr", "schedule", "weight_decay", "augment", "flips", "search_every", "population",
    "generations", "probe_size", "tolerance", "early_stop", "engine", "eps_floor", "time", "optimizer", "clean_phase",
    "augmentation", "undo_collapse", "min_clean_accuracy", "extra_share",
)  # fmt: skip


@step_command("train", writes="model", takes=("model", "data", "strategy"), shared=True)
def command(
    step: Step,
    arch: Annotated[
        str | None, option("A new model: any name that import-model takes. By default by image size.", _MODEL)
    ] = None,
    name: options.ModelName = None,
    input_size: Annotated[str | None, option("Of a new model. By default the data's.", _MODEL, "C,H,W")] = None,
    new_head: Annotated[bool | None, option(_NEW_HEAD, _MODEL, name="--new-head/--keep-head")] = None,
    method: Annotated[str, option(_METHODS, _PARTS)] = "traso",
    checkpoint: Annotated[
        str | None, option("The weights to pass on: sum by default, adv, final or early; for standard clean.", _MODEL)
    ] = None,
    min_clean_accuracy: Annotated[
        float | None, number_option("Make the most robust model that keeps this accuracy, such as 0.8.", _PARTS)
    ] = None,
    preset: Annotated[
        str | None, option("paper: as published. common: one optimiser for every method.", _PARTS)
    ] = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
    threat: options.Threat = None,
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
        str | None, option("ce, trades, dajat, mart, fat, gairat, mail, n-fgsm, clean or FILE.py:NAME.", _PARTS)
    ] = None,
    param: Annotated[list[str] | None, option("A setting of the loss: beta=3.", _PARTS, "KEY=VALUE")] = None,
    attack_schedule: Annotated[str | None, option("fixed, linear or adaptive.", _PARTS)] = None,
    weight_averaging: Annotated[bool | None, option("Keep a moving average.", _PARTS)] = None,
    awp: Annotated[float | None, number_option("Adversarial weight perturbation, such as 0.005.", _PARTS)] = None,
    label_smoothing: Annotated[float | None, number_option("Such as 0.1.", _PARTS)] = None,
    warm_up: Annotated[float | None, number_option("The share of the run over which the attack grows.", _PARTS)] = None,
    clean_phase: Annotated[float | None, number_option("The share of the run that has no attack.", _PARTS)] = None,
    undo_collapse: Annotated[bool | None, option("Go back, with a stronger attack. On by default.", _PARTS)] = None,
    balance: Annotated[bool | None, option("Rare classes count for more. On by default.", _PARTS)] = None,
    epochs: Annotated[int | None, option("30 by default.", _RECIPE)] = None,
    time: Annotated[str | None, option("Size the run to end after so long, such as 10m.", _RECIPE, "TIME")] = None,
    optimizer: Annotated[str | None, option("muon, adamw or sgd. By default the method's.", _RECIPE)] = None,
    lr: Annotated[float | None, number_option("The peak rate. By default the optimiser's.", _RECIPE)] = None,
    schedule: Annotated[str | None, option("linear, cosine, one-cycle, lr1, lr2 or triangle.", _RECIPE)] = None,
    weight_decay: Annotated[float | None, number_option("By default the method's.", _RECIPE)] = None,
    augment: Annotated[bool, option("Random shifts or crops, and flips.", _RECIPE)] = True,
    augmentation: Annotated[str | None, option("shift or crop. By default crop, from 48 pixels.", _RECIPE)] = None,
    flips: Annotated[bool | None, option("By default, where mirroring keeps the classes.", _RECIPE)] = None,
    extra_data: Annotated[str | None, option("More training images, labelled or not.", _EXTRA, "SOURCE")] = None,
    extra_share: Annotated[float | None, number_option("Their share of each batch. 0.5 by default.", _EXTRA)] = None,
    label_model: Annotated[
        str | None, option("Labels them. By default a plain model is trained for that.", _EXTRA, "MODEL")
    ] = None,
    search_every: Annotated[int | None, option(f"Epochs between searches. {_SIZED}", _SEARCH)] = None,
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

    Example: traso train --data cifar10 --eps 8/255 --time 10m
    """
    from traso.cli.framework.resuming import ResumableEpochs
    from traso.steps.train import NotHardenedError, train
    from traso.store.kinds.dataset import read_dataset
    from traso.store.kinds.model import read_model
    from traso.store.kinds.strategy import read_strategy
    from traso.usercode import names_file, read_reference

    limit, inputs = options.seconds(max_time), step.inputs
    model, fine_tune = _starting_model(step, arch, input_size)
    dataset, strategies = inputs.dataset, inputs.resolver.given("strategy")
    # These two methods have no use for the strategy that a pipe may hold.
    strategy = read_strategy(inputs.use(strategies[-1])) if strategies and method not in ("standard", "rift") else None
    settings = {name: step.asked.values[name] for name in _SETTINGS}
    settings |= {"strategy": strategy, "fitness_weights": options.numbers(fitness_weights) or None}
    settings["loss_settings"] = options.attack_settings(param)
    sources = [read_reference(arch)[0].fingerprint] if arch and names_file(arch) else []
    # These are not in the lineage, where later steps would take them for the model's own data and start.
    extra, labeller = inputs.resolver.find("dataset", extra_data), inputs.resolver.find("model", label_model)
    aside = {name: own.digest for name, own in (("extra_data", extra), ("label_model", labeller)) if own}
    run_epochs = ResumableEpochs(step, [*sources, *aside.values()], fine_tuning=fine_tune)
    failure = None
    try:
        trained = train(
            model, dataset, step.asked.budgets, settings, step, step.clock, method=method,
            preset=preset, checkpoint=checkpoint, fine_tune=fine_tune, new_head=new_head, max_time=limit,
            extra_data=read_dataset(extra) if extra else None, run_epochs=run_epochs,
            label_model=read_model(labeller, store=step.store.root) if labeller else None,
        )  # fmt: skip
    except NotHardenedError as error:
        trained, failure = error.trained, error
    if not step.team.is_main_process:
        return None
    _write(step, trained, aside, name)
    if trained.finished and not resume:
        run_epochs.snapshot.discard()
    if failure:
        raise FailedError(f"{failure} Its weights are kept, in {step.outputs[0].path}.")
    # The chosen checkpoint's figures come after the curve, so that they are the run's latest.
    step.last_epoch = len(trained.history) + 1
    metrics = {"epochs": len(trained.history), "finished": trained.finished, "diverged": trained.diverged}
    metrics["checkpoint_epoch"] = trained.checkpoints[trained.checkpoint].epoch
    reached = percent(trained.metrics["val/clean_accuracy"])
    unmet = [] if trained.keeps_floor else [f"clean accuracy reached {reached}, under {percent(min_clean_accuracy)}"]
    return Outcome({**metrics, **trained.metrics}, [_checkpoint_table(trained)], unmet)


def _write(step: Step, trained: Trained, aside: dict[str, str], name: str | None) -> None:
    from traso.models.classifier import seen_keys
    from traso.store.kinds.model import encode_recipe, write_model, write_training
    from traso.store.kinds.strategy import write_strategy

    weights, card = trained.checkpoints[trained.checkpoint].weights, cast("Classifier", trained.model).card
    with step.output("model") as writer:
        write_model(writer, card, weights, trained.examination, seen_keys(trained.model))
        write_training(writer, trained)
        writer.settings["recipe"] = encode_recipe(trained.recipe) | aside
        writer.settings |= {"name": name} if name else {}
    if trained.searches:
        with step.output("strategy", label="strategy") as writer:
            write_strategy(writer, trained.searches, trained.recipe.budget)


def _starting_model(step: Step, arch: str | None, input_size: str | None) -> tuple[Classifier, bool]:
    """Load or build the model, and say whether it is one to fine-tune."""
    from traso.runtime.devices import choose_device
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
    spec = arch or default_architecture(inputs.dataset, choose_device(step.options.device), step.asked.values["preset"])
    model, source = fresh_model(spec, inputs.dataset, options.shape(input_size), step.seed)
    if source:
        trust.remember(source)
    return model, False


def _checkpoint_table(trained: Trained) -> Table:
    rows = []
    for name, kept in trained.checkpoints.items():
        clean, pgd, robust = (percent(kept.scores[f"val/{kind}_accuracy"]) for kind in ("clean", "pgd", "robust"))
        if not trained.finished or "val/reliable" not in kept.scores:
            robust = ""
        elif not kept.scores["val/reliable"]:
            robust = f"{robust}, unreliable"
        rows.append([f"{name} (passed on)" if name == trained.checkpoint else name, kept.epoch, clean, pgd, robust])
    header = ["", "epoch", "clean", "PGD-10", "final attack"]
    return Table(f"Checkpoints, on validation images at {trained.recipe.union}", header, rows)
