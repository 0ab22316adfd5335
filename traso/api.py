"""The steps, on any `nn.Module`, program or function that takes raw pixels in [0, 1]. It is left as it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.jit import ScriptModule

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.loaders import Source, as_images
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.evaluation.run import AdversarialSet
from traso.functions import name_of
from traso.models.building import with_stated
from traso.models.classifier import Classifier, ModelCard
from traso.models.copying import copy_model
from traso.models.formats.objects import as_network
from traso.runtime import RuntimeOptions
from traso.runtime.isolation import isolated
from traso.runtime.model import Model
from traso.search.rules import SearchSize, single_search_rules
from traso.search.strategy import Search
from traso.sizes import parse_number
from traso.steps import attack as attacking
from traso.steps import evaluate as evaluating
from traso.steps import optimize_strategy as searching
from traso.steps import train as training
from traso.steps.attack import AdversarialExamples
from traso.steps.baseline import Baseline, EvaluatedBaseline, ModelBaseline
from traso.steps.context import Context
from traso.steps.request import AttackRequest, Budgets
from traso.threats import Threat
from traso.training.pace import stopwatch

AnyModel = nn.Module | ExportedProgram | Callable[[Tensor], Any]
Attacks = Any  # a name, a function or a class; a list of them; or names with commas between
Sizes = float | str | Sequence[float | str] | None
Norm = str | Threat | None
Threats = Norm | Sequence[str | Threat]
Results = AdversarialExamples | Sequence[AdversarialExamples]


@isolated()
def classifier(
    network: AnyModel,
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
    """Wrap a copy of a network that expects normalised images, as a model that takes raw ones.

    What is given here is obeyed. What is not, a step checks against its labelled images.

    Args:
        network: Any module, program or function. One from here or `load_model` keeps all that is not given anew.
        mean, std: Of pixels in [0, 1]: one value, or one for each channel.
        resize, input_size, interpolation: How files are brought to size: the shorter side, and then the crop.
        classes: The names of the outputs.
        bgr: Whether the network takes its channels in OpenCV's order.
        output: The name or place of the scores, among what the network returns.
        trust_labels: Try no other order of the classes.
    """
    card = network.card if isinstance(network, Classifier) else ModelCard(name_of(network))
    if resize and not (input_size or card.input_size):
        raise InputError("resize is the shorter side before the crop, so it needs input_size, the shape after it.")
    given: dict[str, Any] = {"resize": resize, "input_size": input_size, "interpolation": interpolation, "bgr": bgr}
    given |= {key: tuple(np.ravel(own).tolist()) for key, own in (("mean", mean), ("std", std)) if own is not None}
    given |= {"classes": tuple(classes) or None, "class_order": "index" if trust_labels else None}
    given = {key: value for key, value in given.items() if value is not None}
    given |= {} if output is None else {"output": str(output), "reading": None}
    copy = copy_model(network.network if isinstance(network, Classifier) else as_network(network))
    return Classifier(copy, with_stated(card.told(**given), given))


@isolated()
def attack(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    method: Any = None,
    *,
    eps: float | str | None = None,
    norm: Norm = None,
    threat: Norm = None,
    target: int | str | None = None,
    quantize: bool = False,
    access: str | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> AdversarialExamples:
    """Make adversarial examples. Returns arrays on the CPU: `images`, `predictions`, `success`, `distance` and more.

    Args:
        model, images, eps, norm, threat, quantize, access, seed, options, progress: As for `evaluate`.
        labels: Without them, the attack is on the model's own answers.
        method, **settings: One attack, and its settings. By default the command's: PGD, given gradients and a ball.
        target: A class to reach, by index or name, or "random".
    """
    model = as_model(model)
    methods, budget = listed(method), as_budgets(eps, norm, quantize, threat).one(model)
    if methods is not None and len(methods) != 1:
        raise InputError("This function takes one `method`. Call it once for each.")
    request = AttackRequest(methods, Budgets(norm=budget), settings, target=target, access=access)
    streams = attacking.attack(model, as_images(images, labels), request, Context(seed, options, progress))
    (result,) = map(AdversarialExamples, streams)
    return result


@isolated()
def evaluate(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    attacks: Attacks = None,
    *,
    eps: Sizes = None,
    norm: Norm = None,
    threat: Threats = None,
    curve: bool = False,
    suite: str | None = None,
    adversarial: Results = (),
    baseline: AnyModel | Evaluation | None = None,
    corruptions: bool | str = False,
    quantize: bool = False,
    access: str | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Evaluation:
    """Measure clean and robust accuracy, and keep the verdict on each image.

    Args:
        model: Takes raw pixels in [0, 1]. Images that it is known to have been trained on are left out.
        images, labels: NCHW pixels and their class indices, or a Dataset or DataLoader of both.
        attacks, **settings: By default the ensemble, unless there is a suite. A setting goes to those that take it.
        eps: One budget or several. By default the adversarial sets', else the model's, else L∞ 8/255.
        norm: A norm's name, or a `Threat`.
        threat: In place of those two, a name with its size, such as "patch:5". Several give their union too.
        curve: Also seek each image's nearest example in the norm, which gives the result's `curves`.
        suite: "paper-training" or "paper-detection".
        adversarial: Results of `attack` on these images.
        baseline: A model, which meets the same attacks; or an evaluation, whose images, budgets and attacks are
            then the defaults. The result's `comparison` has the differences, image by image.
        corruptions: Also measure accuracy under the common corruptions: at a random severity for each image and
            kind, or with "all" at all five. Asked for alone, they replace the default attack.
        quantize: Keep examples to what an 8-bit file can carry.
        access: What the attacker gets: "gradients", "scores" or "labels". By default the most that the model gives.
            Without gradients, the setting `queries` is its limit for each image, 5,000 by default.
        seed: Decides every random choice.
        options: The device, precision, batch size and compilation.
        progress: Called with a job's name, the work done and the total.
    """
    model, data, budgets = as_model(model), as_images(images, labels), as_budgets(eps, norm, quantize, threat)
    context = Context(seed, options, progress)
    sets, other = as_sets(adversarial, model, data), as_baseline(baseline, context)
    request = evaluating.EvaluationRequest(
        listed(attacks), budgets, settings, suite, sets=sets, curve=curve, baseline=other, corruptions=corruptions,
        access=access,
    )  # fmt: skip
    return evaluating.evaluate(model, data, request, context)


@isolated()
def train(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    *,
    method: str = "traso",
    eps: float | str | None = None,
    norm: Norm = None,
    threat: Threats = None,
    validation: Source | tuple[Tensor, Tensor] | None = None,
    extra_data: Source | tuple[Tensor, Tensor] | None = None,
    label_model: AnyModel | None = None,
    fine_tune: bool | None = None,
    checkpoint: str | None = None,
    preset: str | None = None,
    seed: int = 0,
    options: RuntimeOptions | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> training.Trained:
    """Harden a copy of the model.

    Args:
        model, images, labels, eps, norm, threat, seed, options, progress: As for `evaluate`, but every image is used.
        method, preset: The training method, and "paper" or "common" for its settings.
        validation: The images that choose the checkpoint. By default a part of `images`.
        extra_data: More training images, with labels or without. `extra_share` of each batch is from them.
        label_model: Labels those that have none. By default a plain model is trained for that.
        fine_tune: Take the recipe for a trained model. By default, if its norms show that it is one.
            True also checks the model against the images first.
        checkpoint: The weights to return: "sum" by default, "adv", "final" or "early"; "floor" with a floor.
        **settings: Of the recipe, such as `epochs` or `time`, `min_clean_accuracy`, `lr`, `loss` and `strategy`.

    Raises:
        NotHardenedError: Fine-tuning gained no robustness. Its `trained` is the result.
    """

    def optional(source: Source | tuple[Tensor, Tensor] | None) -> Images | None:
        return None if source is None else as_images(*source) if isinstance(source, tuple) else as_images(source)

    clock, context = stopwatch(), Context(seed, options, progress)
    # A script comes back as a script.
    model = model if isinstance(model, ScriptModule) else as_model(model)
    return training.train(
        model, as_images(images, labels), as_budgets(eps, norm, threat=threat), settings, context, clock,
        method=method, preset=preset, checkpoint=checkpoint, fine_tune=fine_tune, validation=optional(validation),
        extra_data=optional(extra_data), label_model=None if label_model is None else as_model(label_model),
    )  # fmt: skip


@isolated()
def optimize_strategy(
    model: AnyModel,
    images: Source,
    labels: Tensor | None = None,
    *,
    eps: float | str | None = None,
    norm: Norm = None,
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
    """Search, on training images, for the PGD attack that would train this model best.

    Args:
        model, images, labels, eps, norm, seed, options, progress: As for `train`.
        population, generations, engine: The genetic algorithm's size, and its library: "pymoo" or "geatpy".
        probe_size, lr: The images that score a strategy, and the rate of the trial step on them.
        preset: "paper" runs every generation, and takes the fittest.
    """
    model = as_model(model)
    size, rules = SearchSize(population, generations, probe_size), single_search_rules(preset).told((), None, engine)
    data, budget = as_images(images, labels), as_budgets(eps, norm).one(model)
    return searching.optimize_strategy(model, data, budget, size, rules, lr, Context(seed, options, progress))


def as_model(model: AnyModel) -> nn.Module:
    return cast(nn.Module, model) if isinstance(model, Model) else as_network(model)


def listed(items: Any) -> list[Any] | None:
    """Make a list of one item, of several, or of names with commas between. None stays None."""
    if isinstance(items, str):
        return [name.strip() for name in items.split(",")]
    return None if items is None else list(items) if isinstance(items, Iterable) else [items]


def as_budgets(eps: Sizes, norm: Norm, quantize: bool = False, threat: Threats = None) -> Budgets:
    given = [] if eps is None else np.ravel(np.array(eps, dtype=object)).tolist()
    sizes = [parse_number(size) if isinstance(size, str) else float(size) for size in given]
    return Budgets(sizes, norm, quantize, [threat] if isinstance(threat, str | Threat) else threat or ())


def as_baseline(given: AnyModel | Evaluation | None, context: Context) -> Baseline | None:
    if isinstance(given, Evaluation):
        return EvaluatedBaseline(given)
    if not (given is None or callable(given)):
        raise InputError("`baseline` takes a model or an evaluation. For a file, use load_model or load_evaluation.")
    return None if given is None else ModelBaseline(as_model(given), context)


def as_sets(results: Results, model: nn.Module, clean: Images) -> list[AdversarialSet]:
    results = [results] if isinstance(results, dict) else results or ()
    if not all(isinstance(result, AdversarialExamples) for result in results):
        raise InputError("`adversarial` takes what traso.attack returned, or a list of such results.")
    return [result.as_set(model, clean) for result in results]
