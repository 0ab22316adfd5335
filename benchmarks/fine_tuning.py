"""Fine-tuning published weights with no option, beside a sweep of rates.

python -m benchmarks.fine_tuning FOLDER --photos SOURCE --cifar100 SOURCE [--only NAME] [--rate 0.007 --rate 0.05]
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.measuring import print_header, print_row
from benchmarks.runs import Run, accuracies, results_of
from traso.threats import Linf

_RESNET = "timm:resnet18.a1_in1k"


def main(
    folder: Path,
    photos: Annotated[str, typer.Option()],
    cifar100: str = "cifar100",
    test_images: int = 5000,
    device: str = "cpu",
    rate: Annotated[list[float] | None, typer.Option()] = None,
    only: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    usual = Run(photos, _RESNET, Linf(4 / 255), {"epochs": 6}, pretrained_at=64, test_images=test_images, device=device)
    short = replace(usual, settings={"epochs": 3})
    cases = {
        "resnet18": usual,
        "vit": replace(short, architecture="timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"),
        "mobilenet": replace(short, architecture="timm:mobilenetv3_large_100.ra_in1k"),
        "300-images": replace(usual, settings={"epochs": 10}, training_images=300),
        "cifar100": replace(short, data=cifar100, pretrained_at=32),
    }
    runs = {
        (name, lr): [replace(cases[name], settings={**cases[name].settings, "lr": lr})]
        for name in only or cases
        for lr in (None, *(rate or ()))
    }
    print_header("Case", "Rate", "Clean", "Ensemble", "Time", "Strategies")
    for (name, lr), (result,) in results_of(runs, folder).items():
        print_row(
            [name, lr or "default", *accuracies([result]), f"{result.seconds:.0f} s", "; ".join(result.strategies)]
        )


if __name__ == "__main__":
    typer.run(main)
