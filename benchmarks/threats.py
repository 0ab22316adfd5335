"""The curve and the other threats, against their peers on the first test images. Times are of the CPU, with set-up.

python -m benchmarks.threats curve MODEL --data SOURCE [--count 20]
python -m benchmarks.threats fixed MODEL --data SOURCE --threat l1:12 --threat patch:5 [--count 20]

They need adv-lib, with an empty module `visdom`, and for patches adversarial-robustness-toolbox.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

import traso
from benchmarks.measuring import cpu_timed, for_peer, is_right, load, print_header, print_row, times
from traso.threats import THREATS, read_threat

app = typer.Typer()
_STEPS = 1000


def nearest_by_peers(norm: str) -> dict[str, Callable[..., Tensor]]:
    from adv_lib.attacks import ddn, fmn, pdpgd, sigma_zero

    if norm == "l0":
        return {"σ-zero": partial(sigma_zero, num_steps=_STEPS)}
    order = {"linf": math.inf, "l2": 2, "l1": 1}[norm]
    other = (
        {"DDN": partial(ddn, steps=_STEPS)} if order == 2 else {"PDPGD": partial(pdpgd, norm=order, num_steps=_STEPS)}
    )
    return {"FMN": partial(fmn, norm=order, steps=_STEPS, α_init=10 if norm == "linf" else 1), **other}


def sizes_of(norm: str, model: nn.Module, examples: Tensor, images: Tensor, labels: Tensor) -> Tensor:
    return THREATS[norm](0).distance(examples.detach(), images).masked_fill(is_right(model, examples, labels), math.inf)


@app.command()
def curve(model: Path, data: Annotated[str, typer.Option()], count: int = 20) -> None:
    network, images, labels = load(model, data, count)
    print_header(
        "Norm", "Best peer", "Its median", "traso's", "Mean ratio", "Its time", "traso's", "Faster", "In ε runs"
    )
    for norm in ("linf", "l2", "l1", "l0"):
        found, seconds = cpu_timed(partial(traso.evaluate, network, images, labels, "none", norm=norm, curve=True))
        own, right, peers = found.curves[norm][found.correct], (images[found.correct], labels[found.correct]), {}
        for name, attack in nearest_by_peers(norm).items():
            examples, taken = cpu_timed(partial(attack, for_peer(network).requires_grad_(False), *right))
            peers[name] = sizes_of(norm, network, examples, *right), taken
        best = min(peers, key=lambda name: peers[name][0].median())
        sizes, taken = peers[best]
        ratio = (own / sizes)[sizes.isfinite()].log().mean().exp()
        _, one = cpu_timed(partial(traso.evaluate, network, images, labels, norm=norm, eps=float(own.median())))
        medians = (f"{each.median():.4g}" for each in (sizes, own))
        print_row([norm, best, *medians, f"{ratio:.2f}", *times(taken, seconds), f"{seconds / one:.1f}"])


def by_autoattack(model: nn.Module, images: Tensor, labels: Tensor, threat: Any) -> Tensor:
    from pyautoattack import AutoAttack

    examples = AutoAttack(model, norm="L1", eps=threat.eps, device="cpu", seed=0).run_standard_evaluation(
        images, labels
    )
    return is_right(model, examples[0], labels)


def by_sigma_zero(model: nn.Module, images: Tensor, labels: Tensor, threat: Any) -> Tensor:
    return sizes_of("l0", model, nearest_by_peers("l0")["σ-zero"](model, images, labels), images, labels) > threat.eps


def by_art(model: nn.Module, images: Tensor, labels: Tensor, threat: Any) -> Tensor:
    from art.attacks.evasion import AdversarialPatchPyTorch
    from art.estimators.classification import PyTorchClassifier

    shape, classes, side = tuple(images.shape[1:]), model(images[:1]).shape[1], int(threat.eps)
    wrapped = PyTorchClassifier(model, nn.CrossEntropyLoss(), shape, classes, clip_values=(0, 1), device_type="cpu")
    middle, scale = ((shape[1] - side) // 2, (shape[2] - side) // 2), side / shape[1]
    attack = AdversarialPatchPyTorch(
        wrapped, 0, scale, scale, learning_rate=0.05, patch_shape=(shape[0], side, side), patch_location=middle,
        patch_type="square", targeted=False, verbose=False,
    )  # fmt: skip
    attack.generate(images.numpy(), labels.numpy())
    return is_right(model, torch.from_numpy(attack.apply_patch(images.numpy(), scale)).float(), labels)


def by_foolbox(model: nn.Module, images: Tensor, labels: Tensor, threat: Any) -> Tensor:
    import foolbox

    attack = foolbox.attacks.SpatialAttack(threat.shift, threat.eps, num_translations=5, num_rotations=31)
    return ~attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels)[2]


PEERS = {
    "l1": ("pyautoattack", by_autoattack),
    "l0": ("σ-zero", by_sigma_zero),
    "patch": ("ART", by_art),
    "spatial": ("Foolbox", by_foolbox),
}


@app.command()
def fixed(
    model: Path, data: Annotated[str, typer.Option()], threat: Annotated[list[str], typer.Option()], count: int = 20
) -> None:
    network, images, labels = load(model, data, count)
    print_header("Threat", "Peer", "Right", "Left by it", "By traso", "Reliable", "Its time", "traso's", "Faster")
    for own in map(read_threat, threat):
        found, seconds = cpu_timed(partial(traso.evaluate, network, images, labels, threat=own))
        (name, attack), right = PEERS[own.norm], (images[found.correct], labels[found.correct])
        left, taken = cpu_timed(partial(attack, for_peer(network).requires_grad_(False), *right, own))
        counts = [f"{len(left)} of {count}", int(left.sum()), int(found.robust(own).sum())]
        print_row([own, name, *counts, found.reliable, *times(taken, seconds)])


if __name__ == "__main__":
    app()
