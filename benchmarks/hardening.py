"""What the default training reaches on CIFAR-10 in a given time, with its search and without.

python -m benchmarks.hardening FOLDER --data SOURCE --seconds 1548 [--only NAME] [--seeds 3] [--device cuda]

`--seconds` is the time that release 0.3.0 takes on the machine for 13 epochs of ResNet-20. Each run gets a share of it.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies, results_of
from benchmarks.strategies import fixed
from traso.threats import STANDARD

# The architecture, the share of the time, and any settings.
RUNS: dict[str, tuple[str | None, float, dict[str, Any]]] = {
    "fifth": (None, 0.2, {}),
    "fifth-two-steps": (None, 0.2, fixed("two steps", STANDARD)),
    "fifth-n-fgsm": (None, 0.2, fixed("N-FGSM", STANDARD)),
    "whole": (None, 1, {}),
    "resnet20-half": ("resnet20", 0.5, {}),
}


def main(
    folder: Path,
    data: str = "cifar10",
    seconds: float = 1548,
    device: str = "cpu",
    seeds: int = 1,
    test_images: int = 5000,
    only: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    def runs(architecture: str | None, share: float, settings: dict[str, Any]) -> list[Run]:
        timed = settings | {"time": share * seconds}
        return [
            Run(data, architecture, settings=timed, seed=seed, test_images=test_images, device=device)
            for seed in range(seeds)
        ]

    print_header("Run", "Time", "Epochs", "Clean", "Ensemble", "The first seed's strategies")
    for name, results in results_of({name: runs(*RUNS[name]) for name in only or RUNS}, folder).items():
        first = results[0]
        print_row([name, f"{first.seconds:.0f} s", first.epochs, *accuracies(results), "; ".join(first.strategies)])


if __name__ == "__main__":
    typer.run(main)
