"""Each attack, training method and detector beside its peer. Both sides are set up before the clock starts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torchattacks
from torch import Tensor, nn

from benchmarks.attacks import foolbox_deepfool
from benchmarks.cases import Case
from benchmarks.measuring import PEER_BATCH, for_peer, in_batches, is_right, timed
from benchmarks.plain import PlainModel, plain_step
from traso.attacks.methods import plan_attacks
from traso.attacks.verify import generate
from traso.data.images import Images
from traso.detect.calibration.calibrator import fit
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.methods import METHODS, DetectionMethod
from traso.evaluation.run import evaluate
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.search.strategy import Strategy
from traso.training.learner import Learner
from traso.training.methods import make_recipe
from traso.training.pace import Pace

CPU = RuntimeOptions("cpu")
ATTACKS = ("fgsm", "pgd-10", "apgd-10", "cw", "deepfool", "pgd-20 accuracy")
# pgd-at-linear and rift take pgd-at's steps.
TRAINING = ("standard", "traso", "pgd-at", "trades", "mart", "fat", "gairat", "mail", "n-fgsm")
# The others must first learn from attacks, which at 224 pixels takes many minutes.
_LEARN_NOTHING = {"dual": {"transform": "translate:4"}, "single": {"transform": "translate:4"}, "margin": {}, "fs": {}}
_FIT_IMAGES, _ENOUGH_SECONDS, _MOST_ROUNDS = 60, 2.0, 40
Work = Callable[[], Any]


@dataclass(frozen=True)
class Result:
    peer: str
    peer_seconds: float
    seconds: float
    peer_passes: list[float]  # forward and backward, an image
    passes: list[float]
    share: float  # of the processor's matrix rate
    peer_result: str
    result: str


def races(case: Case) -> Iterator[tuple[str, str, Callable[[], Result]]]:
    """Each one's kind and name, and how to run it."""
    yield from (("attack", name, partial(_attack, case, name)) for name in ATTACKS)
    yield from (("training", name, partial(_training, case, name)) for name in TRAINING if case.batch)
    names = METHODS if case.trained_on and case.count > 1 else _LEARN_NOTHING
    yield from (("detector", name, partial(_detector, case, name)) for name in names)


@cache
def matrix_rate(dtype: torch.dtype) -> float:
    """Operations a second, in large matrix products, by the faster of two libraries."""
    matrix, maps = torch.randn(2048, 2048).to(dtype), torch.randn(1, 2048, 2048, 1).to(dtype)
    maps = maps.contiguous(memory_format=torch.channels_last)
    products = (lambda: matrix @ matrix, lambda: torch.conv2d(maps, matrix[:, :, None, None]))
    return 2 * 2048**3 / min(timed(product, repeats=6)[1] for product in products)


def _attack(case: Case, name: str) -> Result:
    """Both sides also give their verdicts, before and after. Sets are made against the model's own answers, since
    a peer may skip an image that is wrong, where a stored set does not."""
    (images, labels), theirs, eps = case.tensors(case.count), for_peer(case.model), case.budget.eps
    with torch.no_grad():
        labels = labels if name.endswith("accuracy") else torch.cat([theirs(x).argmax(1) for x in images.split(64)])
    data, (attack,) = Images.of(images, labels), plan_attacks([name.split()[0]], [case.budget])
    runtime = Runtime(case.model, data, CPU)
    peers: dict[str, Callable[[], Any]] = {
        "fgsm": lambda: torchattacks.FGSM(theirs, eps),
        "pgd": lambda: torchattacks.PGD(theirs, eps, eps / 4, attack.settings["steps"]),
        "apgd": lambda: torchattacks.APGD(theirs, eps=eps, steps=10),
        "cw": lambda: torchattacks.CW(theirs),
        "deepfool": lambda: foolbox_deepfool(theirs),
    }
    counted, peer_attack = _counting(theirs), peers[name.partition("-")[0]]()

    def summary(examples: Tensor, broken: Tensor) -> str:
        distance = (examples - images).flatten(1).norm(dim=1)[broken].nanmedian()
        return f"{broken.sum()} broken" + ("" if attack.budget.bounded else f", L2 {distance:.3g}")

    def peer() -> str:
        examples = in_batches(peer_attack, images, labels)
        return summary(examples, is_right(theirs, images, labels) & ~is_right(theirs, examples, labels))

    def ours() -> str:
        if name.endswith("accuracy"):
            result = evaluate(runtime, data, [attack], [case.budget])
            return f"{result.clean_accuracy.count - result.robust_accuracy.count} broken"
        blocks = list(generate(runtime, data, attack))
        return summary(*(torch.cat([block[key] for block in blocks]) for key in ("images", "success")))

    library = "Foolbox" if name == "deepfool" else "torchattacks"
    return _race(case, library, case.count, (peer, counted), (ours, _counters(runtime)), "{}")


def _training(case: Case, name: str) -> Result:
    """One step, at a rate that leaves the weights as they are. `traso` takes two steps, and SGD as its peer does."""
    (images, labels), theirs = case.tensors(case.batch), for_peer(case.model)
    recipe = make_recipe(name, budget=case.budget, batch_size=case.batch, lr=1e-9, optimizer="sgd")
    strategy = Strategy.standard(case.budget).told(steps=2 if name == "traso" else None)
    strategy = strategy if recipe.loss.uses_pgd else Strategy(strategy.eps, strategy.eps, 1)
    runtime = Runtime(case.model, Images.of(images, labels), CPU)
    learner, step = Learner(runtime, recipe), plain_step(theirs, recipe, strategy)
    trained = torch.bfloat16 if runtime.model.fast.tuning.bfloat16 else torch.float32
    counters = [*_counters(runtime), (_counting(learner.model), trained, 2)]
    ours = (lambda: float(learner.step(Pace(100), images, labels, strategy)), counters)
    return _race(
        case, "a plain loop", case.batch, (lambda: float(step(images, labels)), _counting(theirs)), ours, "loss {:.2f}"
    )


def _detector(case: Case, name: str) -> Result:
    images, labels = case.tensors(min(case.count, 2000))
    data, settings = Images.of(images, labels), _LEARN_NOTHING.get(name, {})
    runtime = Runtime(case.model, data, CPU)
    plain = Runtime(PlainModel(case.model, data, replace(CPU, batch_size=PEER_BATCH), None), data, CPU)
    fitted = fit(
        DetectionMethod(name), _fitting(case), settings | ({"fit_attacks": ["fgsm"]} if name == "fused" else {})
    )
    peer, ours = (lambda own=own: float(fitted.scores(own, images).median()) for own in (plain, runtime))
    return _race(
        case, "plain passes", len(images), (peer, plain.model.passes), (ours, _counters(runtime)), "median {:.3g}"
    )


@cache
def _fitting(case: Case) -> Fitting:
    part = case.test_images[:_FIT_IMAGES]
    return Fitting(Runtime(case.model, part, CPU), lambda: part, budget=case.budget)


# Passes, the type that they compute in, and the cost of a backward pass in forward passes.
Counters = list[tuple[Counter[str], torch.dtype, int]]


def _race(
    case: Case, library: str, count: int, peer: tuple[Work, Counter[str]], ours: tuple[Work, Counters], form: str
) -> Result:
    """The sides take turns, and each has its best time, of two rounds or more since the first warms it up."""
    seconds: list[list[float]] = [[], []]
    sides = [keeping_freed_memory()(peer[0]) if case.same_allocator else peer[0], keeping_freed_memory()(ours[0])]
    started = time.perf_counter()
    while len(seconds[0]) < (_MOST_ROUNDS if time.perf_counter() - started < _ENOUGH_SECONDS else 2):
        for counter in (peer[1], *(counter for counter, _, _ in ours[1])):
            counter.clear()
        results = []
        for times, work in zip(seconds, sides, strict=True):
            torch.manual_seed(0)
            result, took = timed(work)
            results.append(form.format(result))
            times.append(took)
    ideal = sum(
        (own["forward"] + cost * own["backward"]) * case.operations / matrix_rate(dtype) for own, dtype, cost in ours[1]
    )
    passes = [peer[1], sum((counter for counter, _, _ in ours[1]), Counter[str]())]
    theirs, own = ([each[kind] / count for kind in ("forward", "backward")] for each in passes)
    return Result(library, min(seconds[0]), min(seconds[1]), theirs, own, ideal / min(seconds[1]), *results)


def _counters(runtime: Runtime) -> Counters:
    if runtime.model.fast is runtime.model.exact:
        return [(runtime.model.passes, torch.float32, 1)]
    runtime.model.fast.passes = Counter()
    return [(runtime.model.passes, torch.float32, 1), (runtime.model.fast.passes, torch.bfloat16, 1)]


def _counting(model: nn.Module) -> Counter[str]:
    passes: Counter[str] = Counter()

    def count(module: nn.Module, inputs: Any, logits: Tensor) -> None:
        passes["forward"] += len(logits)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.update(backward=len(gradient)))

    model.register_forward_hook(count)
    return passes
