"""Train ResNet-18 on CIFAR-10 with the default method, in pieces of nine minutes at most, and evaluate it.

python -m benchmarks.resnet18 STORE --data SOURCE [--epochs 60]

Repeat the command until it prints the result. It needs no MLflow.
"""

from pathlib import Path
from typing import Any

import typer

from benchmarks.measuring import print_header, print_row, run_command


def main(store: Path, data: str = "cifar10", arch: str = "resnet18", epochs: int = 60, piece: str = "9m") -> None:
    def traso(*arguments: str) -> dict[str, Any]:
        return run_command(*arguments, "--store", store, "--no-track")

    trained = traso("train", "--data", data, "--arch", arch, "--epochs", str(epochs), "--resume", "--max-time", piece)
    with (store / "seconds.txt").open("a") as pieces:
        print(trained["metrics"]["seconds"], file=pieces)
    if trained["metrics"]["finished"]:
        found = traso("evaluate", "--model", trained["artifacts"]["model"])["metrics"]
        seconds = sum(map(float, (store / "seconds.txt").read_text().split()))
        print_header("Epochs", "Training", "Images", "Clean", "Ensemble", "Evaluating")
        figures = [f"{found[key]:.2%}" for key in ("clean_accuracy", "robust_accuracy")]
        print_row([epochs, f"{seconds:.0f} s", found["n"], *figures, f"{found['seconds']:.0f} s"])


if __name__ == "__main__":
    typer.run(main)
