"""The ensemble beside the standard AutoAttack, on the CPU.

python -m benchmarks.ensemble FOLDER ZOO ROBUST.h5 --imagenet DIR [--cifar10 SOURCE …] [--only PATTERN]

FOLDER keeps the models and AutoAttack's runs, which take about two hours of one core.
"""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import traso
from benchmarks.autoattack_runs import autoattack_stages, seconds_in_model
from benchmarks.measuring import print_header, print_row, timed
from benchmarks.pairs import Pair, pairs
from traso.runtime import RuntimeOptions


@dataclass(frozen=True)
class Result:
    pair: Pair
    theirs: set[int]  # the images that AutoAttack left
    ours: set[int]
    faster: float
    faster_than_passes: float  # than AutoAttack's passes, without its own arithmetic
    faster_than_apgd: float  # than APGD-CE and APGD-T alone

    @property
    def is_as_strong(self) -> bool:
        return self.pair.floor <= len(self.ours) <= len(self.theirs) + self.pair.count // 500


def compare(pair: Pair, folder: Path, precision: str) -> Result:
    stages, (model, images, labels), budget = autoattack_stages(pair, folder), pair.load(), pair.budget
    in_model = seconds_in_model(stages, model, images)
    peer = [seconds / stage.model_share for seconds, stage in zip(in_model, stages, strict=True)]
    options = RuntimeOptions("cpu", precision)
    found, seconds = timed(
        lambda: traso.evaluate(model, images, labels, eps=budget.eps, norm=budget.norm, options=options)
    )
    theirs, ours = set(stages[-1].robust), set(found.robust(budget).nonzero()[:, 0].tolist())
    result = Result(pair, theirs, ours, sum(peer) / seconds, sum(in_model) / seconds, sum(peer[:2]) / seconds)
    counts = [pair.count, found.clean_accuracy.count, len(stages[1].robust), len(theirs)]
    left = f"**{len(ours)}**" if found.reliable else f"{len(ours)}, unreliable"
    times = [f"{sum(peer):.0f} s", f"{seconds:.1f} s", f"**{result.faster:.0f}×**", f"{result.faster_than_apgd:.1f}×"]
    print_row([f"`{pair.model}`", budget, *counts, left, len(ours - theirs), *times])
    return result


def summary(results: list[Result]) -> str:
    def mean(kind: str) -> float:
        return statistics.geometric_mean(getattr(result, kind) for result in results)

    theirs, ours = (sum(len(getattr(result, side)) for result in results) for side in ("theirs", "ours"))
    weaker = [result.pair.name for result in results if not result.is_as_strong]
    return (
        f"{len(results)} pairs: {ours} left, against AutoAttack's {theirs}. Weaker, or under a floor: "
        f"{', '.join(weaker) or 'none'}. Geometric mean {mean('faster'):.1f}× faster, and "
        f"{min(result.faster for result in results):.1f}× at least; {mean('faster_than_passes'):.1f}× its passes "
        f"alone; {mean('faster_than_apgd'):.1f}× APGD-CE with APGD-T."
    )


def main(
    folder: Path,
    zoo: Annotated[Path, typer.Argument(help="The published checkpoints, their nets.py and their images.")],
    robust: Path,
    imagenet: Annotated[str, typer.Option(help="Folders named by WordNet id.")],
    cifar10: str = "cifar10",
    cifar100: str = "cifar100",
    fashion_mnist: str = "fashion-mnist",
    only: str = "",
    precision: str = "auto",
) -> None:
    sources = {"cifar10": cifar10, "cifar100": cifar100, "fashion-mnist": fashion_mnist, "imagenet": imagenet}
    folder.mkdir(parents=True, exist_ok=True)
    chosen, results = [pair for pair in pairs(folder, zoo, robust, sources) if re.search(only, pair.name)], []
    for held_out in sorted({pair.held_out for pair in chosen}):
        print_header(
            "Held out" if held_out else "Tuned on", "Budget", "Images", "Correct", "Left by APGD", "By AutoAttack",
            "By the ensemble", "Missed", "AutoAttack", "Ensemble", "Faster", "Than APGD",
        )  # fmt: skip
        own = [compare(pair, folder, precision) for pair in chosen if pair.held_out == held_out]
        print(f"\n{summary(own)}")
        results += own
    print(f"\nIn all, {summary(results)}")


if __name__ == "__main__":
    typer.run(main)
