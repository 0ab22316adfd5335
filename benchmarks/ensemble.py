"""The ensemble beside the standard AutoAttack, on the CPU.

python -m benchmarks.ensemble ROBUST.h5 FOLDER --cifar10 SOURCE --cifar100 SOURCE --fashion-mnist SOURCE

FOLDER keeps the models of `benchmarks.subjects`, which are trained if they are not there.
"""

from pathlib import Path

import typer
from pyautoattack import AutoAttack
from torch import Tensor, nn

import traso
from benchmarks.measuring import PEER_BATCH, for_peer, is_right, load, print_header, print_row, timed, times
from benchmarks.subjects import SUBJECTS
from traso.attacks.authors import NORM_NAMES
from traso.budget import Budget
from traso.runtime import RuntimeOptions


def compare(name: str, model: nn.Module, images: Tensor, labels: Tensor, budget: Budget) -> None:
    def ensemble(precision: str) -> Tensor:
        options = RuntimeOptions("cpu", precision)
        return traso.evaluate(model, images, labels, eps=budget.eps, norm=budget.norm, options=options).robust(budget)

    ours, our_time = timed(lambda: ensemble("auto"))
    exact, exact_time = timed(lambda: ensemble("float32"))
    adversary = AutoAttack(for_peer(model), norm=NORM_NAMES[budget.norm], eps=budget.eps, seed=0, device="cpu")
    examples, peer_time = timed(lambda: adversary.run_standard_evaluation(images, labels, batch_size=PEER_BATCH)[0])
    correct = is_right(model, images, labels)
    theirs = correct & is_right(model, examples, labels)
    counts = [len(images), int(correct.sum()), int(theirs.sum()), int(ours.sum()), int((ours & ~theirs).sum())]
    print_row(
        [name, budget, *counts, *times(peer_time, our_time), f"{peer_time / exact_time:.1f}×, {exact.sum()} left"]
    )


def main(
    robust: Path,
    folder: Path,
    cifar10: str = "cifar10",
    cifar100: str = "cifar100",
    fashion_mnist: str = "fashion-mnist",
    count: int = 500,
) -> None:
    sources = {"cifar10": cifar10, "cifar100": cifar100, "fashion-mnist": fashion_mnist}
    subjects = [(subject, *subject.load(sources[subject.data], folder)) for subject in SUBJECTS]
    print_header(
        "Model", "Budget", "Images", "Correct", "Left by AutoAttack", "Left by the ensemble", "Missed",
        "AutoAttack", "Ensemble", "Faster", "In float32",
    )  # fmt: skip
    for subject, model, images in subjects:
        name = f"{subject.architecture}, {subject.data}"
        compare(name, model, images[:count].read(), images.labels[:count], subject.budget)
    compare("robust", *load(robust, cifar10, count), Budget())


if __name__ == "__main__":
    typer.run(main)
