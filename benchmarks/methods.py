"""Every training method on Fashion-MNIST, with one recipe for all.

python -m benchmarks.methods FOLDER --data SOURCE [--device cuda]
"""

from dataclasses import replace
from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies, results_of
from traso.threats import Linf
from traso.training.methods import METHODS

BUDGET = Linf(0.1)


def main(
    folder: Path,
    data: str = "fashion-mnist",
    device: str = "cpu",
    epochs: int = 6,
    seeds: int = 3,
    training_images: int = 60_000,
    test_images: int = 5000,
) -> None:
    run = Run(data, "small-cnn", BUDGET, {"epochs": epochs}, preset="common", device=device)
    run = replace(run, training_images=training_images, test_images=test_images)
    runs = {method: [replace(run, method=method, seed=seed) for seed in range(seeds)] for method in METHODS}
    print_header("Method", "Clean", "Ensemble", "Time")
    for method, results in results_of(runs, folder).items():
        print_row([f"`{method}`", *accuracies(results), f"{min(result.seconds for result in results):.0f} s"])


if __name__ == "__main__":
    typer.run(main)
