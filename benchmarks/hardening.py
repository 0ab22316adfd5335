"""The default method against PGD-AT in equal time, and what each of its parts adds. CIFAR-10, ResNet-20.

python -m benchmarks.hardening FOLDER --data SOURCE [--device cuda] [--only NAME] [--seeds 3]

The epochs are those that take about 30 minutes on two CPU cores; half as many for the names that end in "half".
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies
from traso.budget import Budget
from traso.data.sources import read_dataset
from traso.search.rules import PAPER, TRAINING
from traso.search.strategy import Strategy
from traso.training.methods import METHODS, make_recipe

_TEN_STEP_EPOCHS, _TWO_STEP_EPOCHS = 10, 26
_DEFAULT = make_recipe("traso", epochs=_TWO_STEP_EPOCHS)
_HALF = replace(_DEFAULT, epochs=_TWO_STEP_EPOCHS // 2)
RECIPES = {
    "pgd-at": make_recipe("pgd-at", epochs=_TEN_STEP_EPOCHS),
    "pgd-at-same-recipe": make_recipe("pgd-at", epochs=_TEN_STEP_EPOCHS, **METHODS["traso"].own),
    "traso": _DEFAULT,
    "traso-half": _HALF,
    "search-off-half": replace(_HALF, attack_schedule="fixed", strategy=Strategy.standard(Budget()).told(steps=2)),
    "paper-fitness-half": replace(_HALF, rules=replace(TRAINING, weights=PAPER.weights, eps=PAPER.eps)),
    "paper-rules": replace(_DEFAULT, epochs=_TEN_STEP_EPOCHS, rules=PAPER, population=10, generations=3),
}


def plan(seeds: int) -> dict[str, list[Run]]:
    return {name: [Run(name, "resnet20", recipe, seed) for seed in range(seeds)] for name, recipe in RECIPES.items()}


def main(
    folder: Path,
    data: str = "cifar10",
    device: str = "cpu",
    seeds: int = 1,
    only: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    dataset, runs = read_dataset(data), plan(seeds)
    print_header("Run", "Epochs", "Time", "Clean", "PGD-20", "Ensemble", "The first seed's strategies")
    for name in only or runs:
        results = [run.result(dataset, folder, device) for run in runs[name]]
        time = f"{results[0].seconds / 60:.1f} min"
        print_row([name, RECIPES[name].epochs, time, *accuracies(results), "; ".join(results[0].strategies)])


if __name__ == "__main__":
    typer.run(main)
