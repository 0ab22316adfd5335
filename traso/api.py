"""The steps, on any `nn.Module` that takes raw pixels in [0, 1]. The module is left as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from traso.attacks.methods import plan_attacks
from traso.attacks.verify import generate
from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.loaders import Source, as_images
from traso.errors import InputError, check_choice
from traso.evaluation import run
from traso.evaluation.pairing_check import check_pairing
from traso.evaluation.result import Evaluation
from traso.models.building import with_stated
from traso.models.classifier import Classifier, ModelCard
from traso.models.copying import copy_model
from traso.models.outputs import Reading
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.collecting import Collected
from traso.runtime.isolation import isolated
from traso.search.optimize import search_once
from traso.search.rules import SearchSize, single_search_rules
from traso.search.strategy import FoundStrategy, Search
from traso.sizes import parse_number
from traso.threats.table import choose_budgets
from traso.threats.threat import Threat
from traso.training.checkpoints import Checkpoints
from traso.training.conclusion import conclude
from traso.training.methods import make_recipe
from traso.training.recipe import Recipe
from traso.training.rift import start_training
from traso.training.validation import split_validation, validation_sample

Names = str | Sequence[str]
Sizes = float | str | Sequence[float | str] | None


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # a copy of the one given, with the chosen checkpoint's weights
    history: list[dict[str, float]]
    checkpoints: Checkpoints
    searches: list[Search]
    metrics: dict[str, float]  # of `model` on the validation images; its robust accuracy is the ensemble's


@isolated()
def classifier(
    network: nn.Module,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    resize: int | None = None,
    input_size: tuple[int, int, int] | None = None,
    interpolation: str | None = None,
    classes: Sequence[str] = (),
    bgr: bool | None = None,
    output: int | str | None = None,
    trust_labels: bool = False,
) -> Classifier:
    """A copy of a network that expects normalised images, as a model that takes raw ones.

    What is given here is obeyed. What is not, a step checks against its labelled images. `output` is the name or place
    of the scores among what the network returns, and `trust_labels` says that no other order of classes is to be tried.
    A model that this function or `load_model` made keeps all that is not given anew.
    """
    card = network.card if isinstance(network, Classifier) else ModelCard(type(network).__name__)
    if resize and not (input_size or card.input_size):
        raise InputError("resize is the shorter side before the crop, so it needs input_size, the shape after it.")
    given: dict[str, Any] = {"resize": resize, "input_size": input_size, "interpolation": interpolation, "bgr": bgr}
    given |= {key: tuple(np.ravel(own).tolist()) for key, own in (("mean", mean), ("std", std)) if own is not None}
    given |= {"classes": tuple(classes) or None, "class_order": "index" if trust_labels else None}
    given = {key: value for key, value in given.items() if value is not None}
    given |= {} if output is None else {"output": str(output), "reading": None}
    copy = copy_model(network.network if isinstance(network, Classifier) else network)
    return Classifier(copy, with_stated(card.told(**given), given))


@isolated()
def attack(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    method: str = "pgd",
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    target: int | str | None = None,
    quantize: bool = False,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> dict[str, Tensor]:
    """The arrays of an adversarial set, on the CPU: `images`, `predictions`, `success`, `distance` and more."""
    (planned,) = plan_attacks([method], [one_budget(model, eps, norm, quantize=quantize)], settings, target)
    data = as_images(images, labels)
    return dict(
        Collected(len(data), generate(paired(model, data, options), data, planned, seed=seed, progress=progress))
    )


@isolated()
def evaluate(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    attacks: Names = "ensemble",
    *,
    eps: Sizes = None,
    norm: str | None = None,
    quantize: bool = False,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Evaluation:
    """Clean and robust accuracy, with the verdict on each image."""
    budgets = budgets_for(model, eps, norm, quantize=quantize)
    planned, data = plan_attacks(listed(attacks), budgets, settings), labelled(images, labels)
    return run.evaluate(paired(model, data, options), data, planned, budgets, seed=seed, progress=progress)


@isolated()
def train(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    *,
    method: str = "traso",
    eps: float | str | None = None,
    norm: str | None = None,
    validation: Source | tuple[Tensor, Tensor] | None = None,
    fine_tune: bool = False,
    checkpoint: str = "sum",
    preset: str | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Trained:
    """Harden a copy of the model. `settings` are fields of a `Recipe`, such as `epochs` and `lr`."""
    for key in settings:
        check_choice(key, Recipe.__dataclass_fields__.keys() - {"budget"}, "setting")
    data = labelled(images, labels)
    settings.setdefault("batch_size", options and options.batch_size)
    if isinstance(settings.get("strategy"), Search):
        settings["strategy"] = settings["strategy"].best
    if isinstance(found := settings.get("strategy"), FoundStrategy):
        budget = one_budget(model, found.budget.eps if eps is None else eps, norm or found.budget.norm)
        settings["strategy"] = found.scaled_to(budget)
    else:
        budget = one_budget(model, eps, norm)
    recipe = make_recipe(method, preset, fine_tuning=fine_tune, budget=budget, **settings)
    check_choice(checkpoint, recipe.checkpoints, "checkpoint")
    if validation is None:
        data, held = split_validation(data)
    else:
        held = labelled(*validation) if isinstance(validation, tuple) else labelled(validation, None)
        held = validation_sample(held, data)
    if fine_tune:
        paired(model, data, options)
    training = start_training(model, data, held, recipe, options=options, seed=seed, progress=progress)
    for _ in training:
        pass
    trained = conclude(training, checkpoint, model, held, budget, options, progress)
    if isinstance(trained, Classifier):
        trained.card = replace(trained.card, budget=budget)
    scores = training.checkpoints[checkpoint].scores
    searches = [search.found_for(budget) for search in training.searches]
    return Trained(trained, training.history, training.checkpoints, searches, scores)


@isolated()
def optimize_strategy(
    model: nn.Module,
    images: Source,
    labels: Tensor | None = None,
    *,
    eps: float | str | None = None,
    norm: str | None = None,
    population: int = SearchSize.population,
    generations: int = SearchSize.generations,
    probe_size: int = SearchSize.probe_size,
    lr: float = 0.1,
    preset: str | None = None,
    engine: str = "pymoo",
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
) -> Search:
    """Search, on training images, for the PGD attack that would train this model best."""
    size, rules = SearchSize(population, generations, probe_size), single_search_rules(preset).told((), None, engine)
    probe, budget = labelled(images, labels).sample(probe_size, seed), one_budget(model, eps, norm)
    search = search_once(paired(model, probe, options), probe, budget, lr, rules, size, seed, progress)
    return search.found_for(budget)


def paired(model: nn.Module, images: Images, options: RuntimeOptions | None, reading: Reading | None = None) -> Runtime:
    """The model's runtime, once it is known to go with the images."""
    runtime = Runtime(model, images, options, reading)
    check_pairing(runtime, model, images)
    return runtime


def labelled(images: Source, labels: Tensor | None) -> Images:
    if not (data := as_images(images, labels)).are_labelled:
        raise InputError("This step needs labels: give them after the images, or in the loader's batches.")
    return data


def listed(names: Names) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def one_budget(model: nn.Module, eps: Sizes, norm: str | None, *, quantize: bool = False) -> Threat:
    if len(budgets := budgets_for(model, eps, norm, quantize=quantize)) > 1:
        raise InputError("This step takes one eps. Call it once for each.")
    return budgets[0]


def budgets_for(model: nn.Module, eps: Sizes, norm: str | None, *, quantize: bool = False) -> list[Threat]:
    """The ones given, else the one that the model was trained for, else L∞ 8/255."""
    given = [] if eps is None else np.ravel(np.array(eps, dtype=object)).tolist()
    sizes = [parse_number(size) if isinstance(size, str) else float(size) for size in given]
    trained_for = model.card.budget if isinstance(model, Classifier) else None
    return choose_budgets(sizes, norm, [trained_for] if trained_for else [], quantize=quantize)
