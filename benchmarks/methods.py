"""Every training method on Fashion-MNIST, with one recipe for all.

python -m benchmarks.methods FOLDER --data SOURCE [--device cuda]
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies
from traso.data.sources import read_dataset
from traso.search.rules import PAPER, TRAINING
from traso.search.strategy import Strategy
from traso.threats import Linf
from traso.training.methods import METHODS, make_recipe
from traso.training.recipe import Recipe

BUDGET = Linf(0.1)


def plan(epochs: int, seeds: int, *sizes: int) -> dict[str, list[Run]]:
    def recipe(method: str, preset: str | None = "common", **changed: Any) -> Recipe:
        return make_recipe(method, preset, budget=BUDGET, epochs=epochs, **changed)

    recipes = {method: recipe(method) for method in METHODS} | {
        "traso-own-recipe": recipe("traso", None),
        "traso-search-off": recipe("traso", attack_schedule="fixed", strategy=Strategy.standard(BUDGET).told(steps=2)),
        "traso-paper-fitness": recipe("traso", rules=replace(TRAINING, weights=PAPER.weights, eps=PAPER.eps)),
    }
    return {name: [Run(name, "small-cnn", own, seed, *sizes) for seed in range(seeds)] for name, own in recipes.items()}


def main(
    folder: Path,
    data: str = "fashion-mnist",
    device: str = "cpu",
    epochs: int = 6,
    seeds: int = 3,
    training_images: int = 60_000,
    test_images: int = 5000,
) -> None:
    dataset = read_dataset(data)
    print_header("Method", "Clean", "PGD-20", "Ensemble", "Time")
    for method, runs in plan(epochs, seeds, training_images, test_images).items():
        results = [run.result(dataset, folder, device) for run in runs]
        print_row([f"`{method}`", *accuracies(results), f"{min(result.seconds for result in results):.0f} s"])


if __name__ == "__main__":
    typer.run(main)
