"""`fused` and its rivals at a guaranteed 5%, all taught alike, against small attacks that are rounded to 8 bits.

python -m benchmarks.detection_fair MODEL.h5 FOLDER --data SOURCE --eps 8/255,2/255 [--only NAME]

Every method is offered the images, examples and harmless changes that `fused` learns from, and is calibrated under
the same changes. FOLDER keeps the examples and each method's verdicts, so a run that is stopped goes on.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import count as counter
from pathlib import Path
from statistics import mean
from typing import Annotated, Any
from unittest.mock import patch

import torch
import typer
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from benchmarks.measuring import print_header, print_row
from traso.data.sources import read_dataset
from traso.detect.calibration import calibrator, parts
from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors import view
from traso.detect.detectors.fused_training import training_examples, training_images
from traso.detect.detectors.layers import run_with_features
from traso.detect.detectors.methods import METHODS, DetectionMethod
from traso.detect.evaluation.performance import in_report
from traso.detect.transforms.table import Transform
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.runtime import Runtime
from traso.runtime.allocator import keeping_freed_memory
from traso.seeds import generator
from traso.sizes import parse_number
from traso.steps.context import Context, held_out_images
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.model import read_model
from traso.threats import Linf, Threat, round_to_bytes

# These were chosen before `fused` was designed, and nothing was tuned on them.
KEPT_OUT: dict[str, Callable[[Tensor], Tensor]] = {
    "blur": lambda images: vision.gaussian_blur(images, [5, 5], [0.6, 0.6]),
    "gamma": lambda images: images**0.8,
    # About three levels at middle grey.
    "shot noise": lambda images: torch.poisson(3600 * images, generator("shot noise")) / 3600,
    "crop": Transform.parse("scale:1.05"),
}


class _Passes:
    """Remembers the model's outputs for each image, since most rivals ask for the same ones."""

    def __init__(self, runtime: Runtime, layers: list[str]) -> None:
        self._runtime, self._layers, self._known = runtime, layers, dict[bytes, list[Tensor]]()

    @contextmanager
    def remembered(self) -> Iterator[None]:
        def logits(own: view.View, images: Tensor) -> Tensor:
            return self.with_features(self._runtime, images, [])[0].double()

        with patch.object(view, "run_with_features", self.with_features), patch.object(view.View, "model", logits):
            yield

    def with_features(self, runtime: Runtime, images: Tensor, layers: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
        keys = [hashlib.sha256(image.contiguous().numpy()).digest() for image in images]
        if new := [row for row, key in enumerate(keys) if key not in self._known]:
            logits, cells = run_with_features(runtime, images[new], self._layers)
            self._known |= {keys[row]: outputs for row, *outputs in zip(new, logits, *cells, strict=True)}
        logits, *cells = map(torch.stack, zip(*(self._known[key] for key in keys), strict=True))
        return logits, [cells[self._layers.index(name)] for name in layers]


class _Stored(Fitting):
    """Keeps its examples in a folder."""

    folder: Path

    def attack(self, name: str, budget: Threat, rows: Tensor, **settings: Any) -> Examples:
        key = hashlib.sha256(repr((name, budget, self.keys_of(rows), settings)).encode()).hexdigest()[:16]
        make = partial(super().attack, name, budget, rows, **settings)
        return Examples(**_kept(self.folder / f"examples-{key}.pt", lambda: vars(make())))

    def keys_of(self, rows: Tensor) -> list[int]:
        return self._source.keys[rows].tolist()


class _Taught(Fitting):
    """Offers a rival all that `fused` learns from, mixed, so that one that takes only the first few gets every kind."""

    def __init__(self, own: Fitting) -> None:
        super().__init__(own.runtime, lambda: own._source, budget=own.budget)
        families = training_examples(own)
        groups = list(training_images(own, Examples.join(list(families.values())), variation=True))
        clean = Examples.join([group for is_adversarial, group in groups if not is_adversarial])
        # Two rivals split the rows into even and odd, so the changes of an image keep its parity.
        order = torch.randperm(len(clean), generator=generator("mixed"))
        sides = [order[clean.sources[order] % 2 == side] for side in (0, 1)]
        order = torch.stack([side[: min(map(len, sides))] for side in sides], 1).flatten()
        self.images, self._labels = clean.images[order], own.labels[clean.sources[order]]
        rows = torch.zeros(len(own.images), dtype=torch.long).index_put(
            (clean.sources[order],), torch.arange(len(order))
        )
        families["changed"] = groups[-1][1]
        self.given = self.examples = {
            name: replace(family, sources=rows[family.sources])[torch.randperm(len(family), generator=generator(name))]
            for name, family in families.items()
        }
        self._calls = counter()

    @property
    def labels(self) -> Tensor:
        return self._labels

    def attack(self, name: str, budget: Threat, rows: Tensor, **settings: Any) -> Examples:
        """`nss` asks for its examples in ten parts."""
        return Examples.join(list(self.examples.values()))[next(self._calls) % 10 :: 10]


def _kept(path: Path, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path)


def _attacked(report: Fitting, sizes: list[str], count: int, apgd_steps: int) -> dict[str, Tensor]:
    """The successes of each attack. FGSM, which is cheap and often fails, gets more images, and APGD fewer."""
    rows, budgets = torch.arange(len(report.images)), {size: Linf(parse_number(size), quantize=True) for size in sizes}
    plan = {"fgsm": 3 * count, "pgd": count, f"apgd-{apgd_steps}": 2 * count // 3}
    found = {
        f"{name} {size}": report.attack(name, budget, rows[:images]).images
        for size, budget in budgets.items()
        for name, images in plan.items()
    }
    return found | {name: report.attack(name, budgets[sizes[0]], rows[:count]).images for name in ("cw", "deepfool")}


@keeping_freed_memory()
def main(
    model: Path,
    folder: Path,
    data: str = "cifar10",
    eps: str = "8/255,2/255",
    only: Annotated[list[str] | None, typer.Option()] = None,
    limit: Annotated[int | None, typer.Option(help="A sample of the test images, as for calibrate.")] = None,
    count: Annotated[int, typer.Option(help="Images for each attack.")] = 150,
    clean_images: int = 1000,
    apgd_steps: int = 100,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    classifier = read_model(Artifact.open(model))
    images = held_out_images(classifier, read_dataset(data))
    runtime, cut = Runtime(classifier, images), parts.of_test_split(images, Context(limit=limit))
    fitting = _Stored(runtime, lambda: cut.fit or images[:0])
    report = _Stored(runtime, lambda: images[in_report(images.keys, cut.kept_out)])
    fitting.folder = report.folder = folder
    attacked, clean = _attacked(report, eps.split(","), count, apgd_steps), report.images[:clean_images]
    taught, passes = cache(partial(_Taught, fitting)), _Passes(runtime, fitting.layers())

    def verdicts(name: str) -> dict[str, Tensor]:
        fitted = calibrator.fit(DetectionMethod.named(name), fitting if name == "fused" else taught())
        vars(fitted.scorer)["variation"] = True
        detector, sets = calibrator.calibrate(runtime, fitted, cut.calibration).detector(), attacked | {"clean": clean}
        if name == "fused":
            sets |= {kind: vary(clean, kind, seed=1) for kind in VARIATIONS}
            sets |= {f"noise {level}/255": vary(clean, "noise", 1, level) for level in (2, 6)}
            sets |= {kind: round_to_bytes(change(clean).clamp(0, 1)) for kind, change in KEPT_OUT.items()}
        return {key: detector.thresholds.flags(fitted.scores(runtime, pixels)) for key, pixels in sets.items()}

    print(f"\nFitted on {len(fitting.images)} images, and calibrated on {len(cut.calibration)}.")
    print_header("Per cent caught", *(f"{key} ({len(own)})" for key, own in attacked.items()), "Mean", "FPR")
    alarms = {}
    for name in only or METHODS:
        with nullcontext() if name == "fused" else passes.remembered():
            found = _kept(folder / f"{name}-{limit}-{count}-{clean_images}.pt", partial(verdicts, name))
        rates = {key: 100 * float(flags.double().mean()) for key, flags in found.items()}
        caught = [rates.pop(key) for key in attacked]
        print_row([name, *(f"{rate:.1f}" for rate in (*caught, mean(caught), rates["clean"]))])
        alarms = rates if name == "fused" else alarms
    if alarms:
        print_header(f"False alarms of fused, of {len(clean)}", *alarms)
        print_row(["", *(f"{rate:.1f}" for rate in alarms.values())])


if __name__ == "__main__":
    typer.run(main)
