"""Whether the default training gives models whose robust accuracy the ensemble calls reliable.

python -m benchmarks.seeds FOLDER --data SOURCE [--epochs N --training-images N]
"""

from pathlib import Path

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.methods import BUDGET
from benchmarks.runs import Run, accuracies


def main(
    folder: Path,
    data: str = "fashion-mnist",
    device: str = "cpu",
    seeds: int = 10,
    epochs: int | None = None,
    training_images: int | None = None,
    test_images: int = 2000,
) -> None:
    sizes, results = {"training_images": training_images, "test_images": test_images}, []
    print_header("Seed", "Clean", "Ensemble")
    for seed in range(seeds):
        results.append(Run(data, None, BUDGET, {"epochs": epochs}, seed=seed, device=device, **sizes).result(folder))
        print_row([seed, *accuracies(results[-1:])])
    print_row([f"{sum(result.reliable for result in results)} of {seeds} reliable", *accuracies(results)])


if __name__ == "__main__":
    typer.run(main)
