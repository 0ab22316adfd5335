"""The search against five fixed strategies, in equal time, on eight small settings.

python -m benchmarks.strategies FOLDER --fashion-mnist SOURCE --mnist SOURCE --cifar10 SOURCE [--seconds 12]

Images are halved in size, so that a run of seconds takes several epochs.
"""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import typer
from torch.nn import functional as F

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, mean_percent, results_of
from traso.data.pixels import as_bytes
from traso.data.sources import read_dataset
from traso.models.classifier import ModelCard
from traso.models.pairing import framed_images
from traso.search.strategy import Strategy
from traso.threats import L2, Linf, Threat

# In multiples of the budget.
FIXED = {
    "N-FGSM": Strategy(1, 1, 1, noise_size=2),
    "FGSM-RS": Strategy(1, 1.25, 1),
    "two steps": Strategy(1, 0.75, 2),
    "five steps": Strategy(1, 0.4, 5),
    "ten steps": Strategy(1, 0.25, 10),
}
# The fitness was tuned on the first three, and on MNIST.
SETTINGS = [
    ("Fashion-MNIST", "small-cnn", Linf(0.1)),
    ("Fashion-MNIST", "small-cnn", Linf(0.25)),
    ("CIFAR-10", "small-cnn", Linf(16 / 255)),
    ("Fashion-MNIST", "shallow-32", L2(1)),
    ("MNIST", "shallow-32", Linf(0.3)),
    ("MNIST", "small-cnn", L2(0.75)),
    ("CIFAR-10", "shallow-32", Linf(2 / 255)),
    ("CIFAR-10", "small-cnn", L2(0.5)),
]
_TRAINING_IMAGES, _TEST_IMAGES, _VALIDATION_IMAGES = 12_000, 2000, 300


def fixed(name: str, budget: Threat) -> dict[str, Any]:
    """Settings for the default recipe with this strategy throughout."""
    strategy = FIXED[name].times(budget.eps)
    return {"strategy": strategy, "attack_schedule": "fixed", "warm_up": 0.3, "undo_collapse": False}


def halved(source: str, path: Path, validation_images: int = _VALIDATION_IMAGES) -> str:
    """Write the first images of a data set at half their size."""
    if not path.exists():
        dataset = read_dataset(source)
        training, test = (framed_images(ModelCard(""), dataset, split) for split in ("train", "test"))
        parts = {"val": training[:validation_images], "train": training[validation_images:][:_TRAINING_IMAGES]}
        arrays: dict[str, Any] = {}
        for name, images in (parts | {"test": test[:_TEST_IMAGES]}).items():
            arrays |= {f"x_{name}": as_bytes(F.avg_pool2d(images.read(), 2).numpy()), f"y_{name}": images.labels}
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **arrays)
    return str(path)


def main(
    folder: Path,
    fashion_mnist: str = "fashion-mnist",
    mnist: str = "mnist",
    cifar10: str = "cifar10",
    seconds: float = 12,
    seeds: int = 3,
    device: str = "cpu",
) -> None:
    sources, runs = {"Fashion-MNIST": fashion_mnist, "MNIST": mnist, "CIFAR-10": cifar10}, {}
    for setting in SETTINGS:
        data, architecture, budget = setting
        run = Run(halved(sources[data], folder / f"{data}.npz"), architecture, budget, test_images=1000, device=device)
        for name in ("search", *FIXED):
            settings = {"time": seconds} | (fixed(name, budget) if name in FIXED else {})
            runs[setting, name] = [replace(run, settings=settings, seed=seed) for seed in range(seeds)]
    # Imports would otherwise take a part of the first run's time.
    replace(run, settings={"epochs": 1}, training_images=256, test_images=10).train_and_judge()
    results = results_of(runs, folder)
    robust = {key: mean_percent(own, "robust") for key, own in results.items()}
    print_header("Data", "Network", "Budget", "Search", *FIXED, "Lead over the best")
    for setting in SETTINGS:
        cells = [
            f"{mean_percent(results[setting, name], 'clean'):.1f} / {robust[setting, name]:.1f}"
            for name in ("search", *FIXED)
        ]
        lead = robust[setting, "search"] - max(robust[setting, name] for name in FIXED)
        print_row([*setting, *cells, f"{lead:+.1f}"])
    leads = [statistics.mean(robust[own, "search"] - robust[own, name] for own in SETTINGS) for name in FIXED]
    print_row(["The search's mean lead", "", "", "", *(f"{lead:+.1f}" for lead in leads), ""])


if __name__ == "__main__":
    typer.run(main)
