"""Train ResNet-18 on CIFAR-10 with DAJAT for a given time, and evaluate it.

python -m benchmarks.resnet18 STORE --data SOURCE [--time 25m] [--method traso]

If it is interrupted, repeat the command. It needs no MLflow.
"""

from pathlib import Path
from typing import Any

import typer

from benchmarks.measuring import print_header, print_row, run_command


def main(store: Path, data: str = "cifar10", arch: str = "resnet18", time: str = "25m", method: str = "dajat") -> None:
    def traso(*arguments: str) -> dict[str, Any]:
        return run_command(*arguments, "--store", store, "--no-track")

    trained = traso("train", "--data", data, "--arch", arch, "--method", method, "--time", time, "--resume")
    found = traso("evaluate", "--model", trained["artifacts"]["model"])["metrics"]
    print_header("Time", "Epochs", "Images", "Clean", "Ensemble", "Evaluating")
    figures = [f"{found[key]:.2%}" for key in ("clean_accuracy", "robust_accuracy")]
    print_row([time, trained["metrics"]["epochs"], found["n"], *figures, f"{found['seconds']:.0f} s"])


if __name__ == "__main__":
    typer.run(main)
