"""Whether the default training gives models whose robust accuracy the ensemble calls reliable.

python -m benchmarks.seeds FOLDER --data SOURCE [--epochs N --training-images N]
"""

from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.methods import BUDGET
from benchmarks.runs import Run, accuracies
from traso.data.sources import read_dataset
from traso.training.methods import make_recipe


def main(
    folder: Path,
    data: str = "fashion-mnist",
    device: str = "cpu",
    seeds: int = 10,
    epochs: int | None = None,
    training_images: int | None = None,
    test_images: int = 2000,
) -> None:
    dataset, recipe, results = read_dataset(data), make_recipe("traso", budget=BUDGET, epochs=epochs), []
    print_header("Seed", "Clean", "PGD-20", "Ensemble")
    for seed in range(seeds):
        run = Run(f"default-{training_images or 'all'}", "small-cnn", recipe, seed, training_images, test_images)
        results.append(run.result(dataset, folder, device))
        print_row([seed, *accuracies(results[-1:])])
    print_row([f"{sum(result.reliable for result in results)} of {seeds} reliable", *accuracies(results)])


if __name__ == "__main__":
    typer.run(main)
