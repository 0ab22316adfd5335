"""Make the TRA²SO paper's tables: every method with `--preset paper`, under the paper's attacks.

python examples/paper_tables.py [--data cifar10 --data cifar100]

Each run has the paper's length, up to 200 epochs of ResNet-18, so this needs a GPU. If it is stopped, the same command
goes on from the last finished epoch, and Seconds then counts the last part alone.
`--arch`, `--epochs` and `--limit` make a smaller table, which is not the paper's.
"""

import json
import subprocess
import sys
from typing import Annotated, Any

import typer

LINEAR = ("--method", "pgd-at-linear", "--step-size", "2/255", "--attack-eps")
# Each run's options, and the checkpoints that the table shows.
RUNS = {
    "PGD-AT, lr2": (("--method", "pgd-at"), ("final", "adv")),
    "PGD-AT, lr1": (("--method", "pgd-at", "--schedule", "lr1"), ("final", "adv")),
    **{f"PGD-AT-linear {top}": ((*LINEAR, top), ("adv",)) for top in ("8/255", "12/255", "16/255")},
    **{name.upper(): (("--method", name), ("adv",)) for name in ("trades", "mart", "fat", "gairat", "mail")},
    "AT+RiFT": (("--method", "rift"), ("final",)),
    # The authors trained on past the early stop, in order to report the other checkpoints.
    "TRA²SO": (("--method", "traso", "--no-early-stop"), ("final", "early", "sum", "adv")),
}
COLUMNS = {"Clean": "clean_accuracy"} | {
    name: f"accuracy/{name.lower()}" for name in ("FGSM", "PGD-10", "PGD-20", "PGD-50", "AutoAttack", "CW")
}


def traso(*arguments: str) -> dict[str, Any]:
    done = subprocess.run([sys.executable, "-m", "traso", *arguments], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise typer.Exit(done.returncode)
    return json.loads(done.stdout)


def main(
    data: Annotated[list[str] | None, typer.Option(help="By default cifar10 and cifar100.")] = None,
    only: Annotated[list[str] | None, typer.Option(help=f"Some of: {'; '.join(RUNS)}.")] = None,
    arch: str = "resnet18",
    epochs: int | None = None,
    limit: Annotated[int | None, typer.Option(help="Test images.")] = None,
) -> None:
    if unknown := set(only or ()) - set(RUNS):
        raise typer.BadParameter(f"There is no run called {min(unknown)!r}.")
    length = ("--epochs", str(epochs)) if epochs else ()
    sample = ("--limit", str(limit)) if limit else ()
    for source in data or ["cifar10", "cifar100"]:
        print(f"\n| {source} | {' | '.join(COLUMNS)} | Seconds |\n{'|---' * (len(COLUMNS) + 2)}|", flush=True)
        for name in only or RUNS:
            options, checkpoints = RUNS[name]
            run = traso("train", "--data", source, "--arch", arch, "--preset", "paper", "--resume", *options, *length)
            for checkpoint in checkpoints:
                (model,) = traso("import-model", run["artifacts"]["model"], "--checkpoint", checkpoint)["outputs"]
                found = traso("evaluate", "--model", model, "--suite", "paper-training", *sample)["metrics"]
                cells = " | ".join(f"{100 * found[key]:.2f}" for key in COLUMNS.values())
                print(f"| {name}, {checkpoint} | {cells} | {run['metrics']['seconds']:.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
