"""The attacks that see only labels, beside the HopSkipJump of ART and of Foolbox.

python -m benchmarks.queries MODEL --data SOURCE --threat linf:0.2 --threat l2:2 [--count 50] [--iterations 10]

It needs adversarial-robustness-toolbox. Times are of the processor, with each library's set-up but not its import.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import foolbox
import numpy as np
import torch
import typer
from torch import Tensor, nn

import traso
from benchmarks.measuring import PEER_BATCH, cpu_timed, for_peer, is_right, load, print_header, print_row
from traso.seeds import seeded
from traso.threats import Threat, read_threat


@dataclass(frozen=True)
class Race:
    model: nn.Module
    images: Tensor  # which it gets right
    labels: Tensor
    budget: Threat
    iterations: int  # of HopSkipJump


@dataclass(frozen=True)
class Run:
    broken: int
    queries: float  # the mean over all images
    seconds: float

    def __str__(self) -> str:
        return f"{self.broken}; {self.queries:,.0f}; {self.seconds:.1f} s"


def by_art(race: Race, model: nn.Module) -> Tensor:
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import PyTorchClassifier

    classes, norm = model(race.images[:1]).shape[1], {"linf": np.inf, "l2": 2}[race.budget.norm]
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), race.images.shape[1:], classes, clip_values=(0, 1))
    attack = HopSkipJump(wrapped, PEER_BATCH, norm=norm, max_iter=race.iterations, verbose=False)
    return torch.from_numpy(attack.generate(race.images.numpy())).float()


def by_foolbox(race: Race, model: nn.Module) -> Tensor:
    attack = foolbox.attacks.HopSkipJumpAttack(steps=race.iterations, constraint=race.budget.norm)
    # Its own start is noise, and it gives up on the whole batch if the model takes all noise for one image's class.
    others = (race.labels[:, None] != race.labels).int().argmax(1)
    noise = torch.rand_like(race.images)
    starts = torch.where(is_right(model, noise, race.labels).view(-1, 1, 1, 1), race.images[others], noise)
    return attack.run(foolbox.PyTorchModel(model, (0, 1)), race.images, race.labels, starting_points=starts)


def run_peer(race: Race, attack: Callable[[Race, nn.Module], Tensor]) -> Run:
    """An example counts if it fools as it is and is within the budget, or once it is projected."""
    counts, model = [], for_peer(race.model).requires_grad_(False)

    def count(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        counts.append(len(inputs[0]))
        # With NumPy 2, ART sends some images as float64.
        return inputs[0].float()

    model.register_forward_pre_hook(count)
    with seeded(0):
        found, seconds = cpu_timed(partial(attack, race, model))
    queries = sum(counts) / len(found)
    broken = race.budget.contains(found, race.images) & ~is_right(model, found, race.labels)
    broken |= ~is_right(model, race.budget.project(found, race.images), race.labels)
    return Run(int(broken.sum()), queries, seconds)


def run_traso(race: Race, limit: int) -> tuple[Run, list[int]]:
    """Also returns the queries of each success, the fewest first."""
    evaluate = partial(traso.evaluate, race.model, race.images, race.labels, threat=race.budget)
    result, seconds = cpu_timed(partial(evaluate, access="labels", queries=limit))
    (column,) = result.columns.values()
    assert column.queries is not None
    needed = sorted(column.queries[result.broken_by(column)].tolist())
    return Run(len(needed), float(column.queries.float().mean()), seconds), needed


def main(
    model: Path,
    data: Annotated[str, typer.Option()],
    threat: Annotated[list[str], typer.Option()],
    count: int = 50,
    iterations: int = 10,
) -> None:
    import art.attacks.evasion  # noqa: F401

    network, images, labels = load(model, data, 2 * count)
    chosen = is_right(network, images, labels).nonzero()[:count, 0]
    traso.evaluate(network, images[:2], labels[:2], access="labels", queries=1)
    print_header(
        "Model", "Budget", "Images", "ART", "Foolbox", "traso, with half the limit", "Faster",
        "traso, to break as many", "Its limit", "Fewer queries", "Faster",
    )  # fmt: skip
    for budget in map(read_threat, threat):
        race = Race(network, images[chosen], labels[chosen], budget, iterations)
        peers = [run_peer(race, attack) for attack in (by_art, by_foolbox)]
        # Each figure is held against the peer that is better in it.
        most, queries = max(peer.broken for peer in peers), min(peer.queries for peer in peers)
        seconds = min(peer.seconds for peer in peers)
        half, needed = run_traso(race, int(queries / 2))
        row = [f"`{model.stem}`", budget, len(chosen), *peers, half, f"{seconds / half.seconds:.1f}×"]
        if 0 < most <= len(needed):
            equal, _ = run_traso(race, limit := needed[most - 1])
            row += [equal, limit, f"{queries / limit:.1f}×", f"{seconds / equal.seconds:.1f}×"]
        print_row(row)


if __name__ == "__main__":
    typer.run(main)
