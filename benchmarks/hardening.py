"""The default method against PGD-AT in equal time, and what each of its parts adds. CIFAR-10, ResNet-20.

python -m benchmarks.hardening FOLDER --data SOURCE [--device cuda] [--only NAME] [--seeds 3] [--cores 1]

The epochs are those that take about 30 minutes on so many CPU cores; half as many for the names that end in "half".
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies
from traso.data.sources import read_dataset
from traso.search.rules import PAPER, TRAINING
from traso.search.strategy import Strategy
from traso.threats import STANDARD
from traso.training.methods import METHODS, make_recipe

# In half an hour, for each CPU core.
_TEN_STEP_EPOCHS, _TWO_STEP_EPOCHS = 5, 13


def plan(seeds: int, cores: int = 2) -> dict[str, list[Run]]:
    slow, default = cores * _TEN_STEP_EPOCHS, make_recipe("traso", epochs=cores * _TWO_STEP_EPOCHS)
    half = replace(default, epochs=default.epochs // 2)
    recipes = {
        "pgd-at": make_recipe("pgd-at", epochs=slow),
        "pgd-at-same-recipe": make_recipe("pgd-at", epochs=slow, **METHODS["traso"].own),
        "traso": default,
        "traso-half": half,
        "search-off-half": replace(half, attack_schedule="fixed", strategy=Strategy.standard(STANDARD).told(steps=2)),
        "paper-fitness-half": replace(half, rules=replace(TRAINING, weights=PAPER.weights, eps=PAPER.eps)),
        "paper-rules": replace(default, epochs=slow, rules=PAPER, population=10, generations=3),
    }
    return {name: [Run(name, "resnet20", recipe, seed) for seed in range(seeds)] for name, recipe in recipes.items()}


def main(
    folder: Path,
    data: str = "cifar10",
    device: str = "cpu",
    seeds: int = 1,
    cores: int = 2,
    only: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    dataset, runs = read_dataset(data), plan(seeds, cores)
    print_header("Run", "Epochs", "Time", "Clean", "PGD-20", "Ensemble", "The first seed's strategies")
    for name in only or runs:
        results = [run.result(dataset, folder, device) for run in runs[name]]
        time = f"{results[0].seconds / 60:.1f} min"
        print_row([name, runs[name][0].recipe.epochs, time, *accuracies(results), "; ".join(results[0].strategies)])


if __name__ == "__main__":
    typer.run(main)
