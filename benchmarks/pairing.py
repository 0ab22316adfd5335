"""The check of a pairing, on models and data that belong together: whether it refuses any, and what it costs.

python -m benchmarks.pairing FOLDER ZOO MODELS --imagenet DIR --cifar10 SOURCE --photos DIR [--only PATTERN]
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer

import traso
from benchmarks.measuring import print_header, print_row, run_command, timed
from traso.evaluation.pairing_check import check_pairing
from traso.runtime import Runtime

_ZOO = {
    "four_convs": ("mnist_trades", "mnist_ddn_l2", "mnist_plain"),
    "small28": ("mnist_fast_fgsm", "mnist_cnn_a_adv", "mnist_mmr_univ", "mnist_kw_01"),
    "binary_cnn": ("mnist_binary_cnn",),
    "colt28": ("mnist_colt_01",),
    "small32_sdp": ("cifar_cnn_a_adv",),
    "dverge": ("cifar_dverge3",),
}
_TIMM = ("resnet18.a1_in1k", "densenet121.tv_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k")
_IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
# Architecture, data, and the number of images of its one epoch.
_BRIEF = (
    ("small-cnn", "cifar10", 256),
    ("small-cnn", "cifar10", 10_000),
    ("resnet20", "cifar10", 1000),
    ("resnet20", "cifar10", 10_000),
    ("resnet20", "photos", 3000),
)
Pairing = tuple[str, list[object], object]


def right_pairings(folder: Path, zoo: Path, models: Path, data: dict[str, str]) -> Iterator[Pairing]:
    """Each one's name, the arguments of import-model, and its data. No more is stated than has to be."""
    for builder, names in _ZOO.items():
        for name in names:
            images = zoo / "mnist_test.npz" if name.startswith("mnist") else data["cifar10"]
            yield name, [f"{zoo}/nets.py:{builder}", "--weights", zoo / f"{name}.safetensors"], images
    for weights in ("resnet20.th", "resnet32.th", "resnet20-robust.safetensors"):
        how = [f"{models}/cifar_resnet.py:{weights[:8]}", "--weights", models / weights, *_IMAGENET]
        yield weights.partition(".")[0], list(how), data["cifar10"]
    for name in _TIMM:
        yield name.partition(".")[0], [f"timm:{name}"], data["imagenet"]
        # As after fine-tuning, when the library's preprocessing is no longer known to be right.
        if not (saved := folder / f"{name}.safetensors").exists():
            _run(folder, "export", "--model", f"timm:{name}", "--out", saved)
        yield f"{name.partition('.')[0]} --weights", [f"timm:{name}", "--weights", saved], data["imagenet"]
    for architecture, source, count in _BRIEF:
        name, size = f"{architecture}, one epoch on {count:,} of {source}", ["--input-size", "3,32,32"]
        trained, weights = (folder / f"{architecture}-{source}-{count}.{ending}" for ending in ("h5", "safetensors"))
        if not weights.exists():
            recipe = ["--method", "standard", "--epochs", 1, "--limit", count, "--eps", 0, *size]
            _run(folder, "train", "--arch", architecture, "--data", data[source], *recipe, "--out", trained)
            _run(folder, "export", trained, "--out", weights)
        card = traso.load_model(trained).card
        normalisation = ["--mean", ",".join(map(str, card.mean)), "--std", ",".join(map(str, card.std))]
        yield name, [architecture, "--weights", weights, *normalisation, *size], data[source]
    yield "resnet20, untrained", ["resnet20"], data["cifar10"]


def _run(folder: Path, *arguments: object) -> dict[str, Any]:
    return run_command(*arguments, "--store", folder / "store", "--no-track", "--quiet")


def measure(folder: Path, pairing: Pairing) -> float:
    """The share that the check adds to the step's own time. A refusal ends the benchmark."""
    name, how, data = pairing
    # The same weights are one model in a store, whoever gave them.
    folder = folder / "own" if name.endswith("--weights") else folder
    cost: dict[str, float] = {}

    def clocked(runtime: Runtime, *arguments: Any) -> None:
        # The attacks would make the fast twin anyway.
        runtime.module(exact=False)
        before = runtime.model.passes["forward"]
        cost["seconds"] = timed(partial(check_pairing, runtime, *arguments))[1]
        cost["passes"] = runtime.model.passes["forward"] - before

    (model,), (dataset,) = (_run(folder, *step)["outputs"] for step in (["import-model", *how], ["import-data", data]))
    with patch("traso.steps.context.check_pairing", clocked):
        metrics = _run(folder, "evaluate", "--model", model, "--data", dataset, "--limit", 500)["metrics"]
    added = cost["seconds"] / (metrics["seconds"] - cost["seconds"])
    times = [f"{cost['seconds']:.2f} s", f"{metrics['seconds']:.1f} s", f"{added:.1%}"]
    print_row([f"`{name}`", f"{metrics['clean_accuracy']:.1%}", cost["passes"], *times])
    return added


def main(
    folder: Path,
    zoo: Annotated[Path, typer.Argument(help="The published checkpoints, their nets.py and their images.")],
    models: Annotated[Path, typer.Argument(help="cifar_resnet.py and its three checkpoints.")],
    imagenet: Annotated[str, typer.Option(help="Folders named by WordNet id.")],
    photos: Annotated[str, typer.Option(help="Photographs in class folders, with splits.")],
    cifar10: str = "cifar10",
    only: str = "",
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    every = right_pairings(folder, zoo, models, {"cifar10": cifar10, "imagenet": imagenet, "photos": photos})
    print_header("Model", "Clean", "Images run", "Check", "Evaluate", "Added")
    added = sorted(measure(folder, pairing) for pairing in every if re.search(only, pairing[0]))
    print(f"\nNone of {len(added)} refused. Added: median {added[len(added) // 2]:.1%}, at most {added[-1]:.1%}.")


if __name__ == "__main__":
    typer.run(main)
