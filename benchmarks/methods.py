"""Every training method on Fashion-MNIST, with one recipe for all.

python -m benchmarks.methods FOLDER --data SOURCE [--device cuda]
"""

from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies
from traso.budget import Budget
from traso.data.sources import read_dataset
from traso.training.methods import METHODS, make_recipe


def plan(epochs: int, seeds: int) -> dict[str, list[Run]]:
    recipes = {method: make_recipe(method, "common", budget=Budget(0.1), epochs=epochs) for method in METHODS}
    return {name: [Run(name, "small-cnn", recipe, seed) for seed in range(seeds)] for name, recipe in recipes.items()}


def main(folder: Path, data: str = "fashion-mnist", device: str = "cpu", epochs: int = 8, seeds: int = 3) -> None:
    dataset = read_dataset(data)
    print_header("Method", "Clean", "PGD-20", "Ensemble")
    for method, runs in plan(epochs, seeds).items():
        print_row([f"`{method}`", *accuracies([run.result(dataset, folder, device) for run in runs])])


if __name__ == "__main__":
    typer.run(main)
