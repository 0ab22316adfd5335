"""A floor under clean accuracy, against a sweep of five runs at fixed sizes of attack.

python -m benchmarks.floors FOLDER --fashion-mnist SOURCE --cifar10 SOURCE [--epochs 6]

Images are halved in size. The sweep's robust accuracy is interpolated at the clean accuracy that the floor gave.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, mean_percent, results_of
from benchmarks.strategies import halved
from traso.threats import STANDARD, Linf
from traso.training.validation import MOST_FOR_A_FLOOR

SETTINGS = {"Fashion-MNIST": (Linf(0.15), (0.78, 0.81, 0.84)), "CIFAR-10": (STANDARD, (0.51, 0.54, 0.57))}
_SHARES = (0.1, 0.25, 0.5, 0.75, 1)


def main(
    folder: Path,
    fashion_mnist: str = "fashion-mnist",
    cifar10: str = "cifar10",
    epochs: int = 6,
    seeds: int = 1,
    device: str = "cpu",
) -> None:
    print_header("Data", "Floor", "Clean", "Ensemble", "The sweep at that accuracy", "The sweep")
    for source, (name, (budget, floors)) in zip((fashion_mnist, cifar10), SETTINGS.items(), strict=True):
        run = Run(halved(source, folder / f"{name}-floors.npz", MOST_FOR_A_FLOOR), "small-cnn", budget, device=device)
        asked = {("floor", floor): {"min_clean_accuracy": floor} for floor in floors}
        for share in _SHARES:
            eps = share * budget.eps
            asked["sweep", share] = {"attack_eps": eps, "step_size": 0.75 * eps, "steps": 2, "warm_up": 0.3}
        runs = {
            key: [replace(run, settings=settings | {"epochs": epochs}, seed=seed) for seed in range(seeds)]
            for key, settings in asked.items()
        }
        found = {
            key: [mean_percent(own, kind) for kind in ("clean", "robust")]
            for key, own in results_of(runs, folder).items()
        }
        sweep = sorted(found["sweep", share] for share in _SHARES)
        points = ", ".join(f"{clean:.1f} / {robust:.1f}" for clean, robust in sweep)
        for floor in floors:
            clean, robust = found["floor", floor]
            swept = np.interp(clean, *zip(*sweep, strict=True))
            print_row([name, f"{floor:.0%}", f"{clean:.1f}", f"{robust:.1f}", f"{swept:.1f}", points])


if __name__ == "__main__":
    typer.run(main)
