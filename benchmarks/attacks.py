"""PGD, DeepFool and C&W beside torchattacks and Foolbox, on the CPU.

python -m benchmarks.attacks PLAIN.h5 ROBUST.h5 --data cifar10

traso's times always include copying and checking the model.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import foolbox
import torch
import torchattacks
import typer
from torch import Tensor, nn

import traso
from benchmarks.measuring import for_peer, in_batches, is_right, load, print_header, print_row, timed, times
from traso.attacks.pgd import pgd
from traso.attacks.task import Task
from traso.data.images import Images
from traso.models.builtin import ARCHITECTURES
from traso.runtime import Runtime, RuntimeOptions
from traso.threats import STANDARD

CPU = RuntimeOptions("cpu")
Peer = Callable[[Tensor, Tensor], Tensor]


def pgd_examples(images: Tensor, labels: Tensor) -> None:
    """Every image takes every step, so the weights do not matter."""
    model = ARCHITECTURES["resnet18"]().eval()

    def examples(precision: str) -> Tensor:
        runtime = Runtime(model, Images.of(images, labels), RuntimeOptions("cpu", precision))
        return pgd(Task(runtime, images, labels, STANDARD))

    adversarial, peer = timed(partial(in_batches, torchattacks.PGD(for_peer(model), steps=10), images, labels), 2)
    verdicts = timed(lambda: [is_right(model, each, labels) for each in (images, adversarial)])[1]
    for work, peer_time, ours in (
        ("PGD-10 examples", peer, partial(examples, "auto")),
        ("the same, in float32", peer, partial(examples, "float32")),
        ("PGD-10 examples and verdicts", peer + verdicts, partial(traso.attack, model, images, labels, options=CPU)),
    ):
        print_row([work, "ResNet-18", len(images), "torchattacks", *times(peer_time, timed(ours, 2)[1]), "", ""])


def pgd_accuracy(name: str, model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> None:
    attack = torchattacks.PGD(for_peer(model), steps=steps)
    right, peer = timed(lambda: is_right(model, in_batches(attack, images, labels), labels))
    result, ours = timed(partial(traso.evaluate, model, images, labels, f"pgd-{steps}", options=CPU))
    figures = [f"{right.float().mean():.1%}", f"{result.robust_accuracy.value:.1%}"]
    print_row([f"PGD-{steps} accuracy", name, len(images), "torchattacks", *times(peer, ours), *figures])


def nearest(method: str, peers: dict[str, Peer], name: str, model: nn.Module, images: Tensor, labels: Tensor) -> None:
    def summary(examples: Tensor) -> str:
        right = is_right(model, images, labels)
        success = right & ~is_right(model, examples, labels)
        return f"{success.sum()}/{right.sum()}, L2 {(examples - images).flatten(1).norm(dim=1)[success].median():.4f}"

    found, ours = timed(partial(traso.attack, model, images, labels, method, options=CPU))
    for library, attack in peers.items():
        examples, peer = timed(partial(in_batches, attack, images, labels))
        print_row([method, name, len(images), library, *times(peer, ours), summary(examples), summary(found["images"])])


def foolbox_deepfool(model: nn.Module) -> Peer:
    wrapped = foolbox.PyTorchModel(model.requires_grad_(False), (0, 1), "cpu")
    return lambda images, labels: foolbox.attacks.L2DeepFoolAttack()(wrapped, images, labels, epsilons=None)[1]


def main(plain: Path, robust: Path, data: str = "cifar10", count: int = 1000) -> None:
    torch.manual_seed(0)
    print_header("Work", "Model", "Images", "Peer", "Peer's time", "traso's", "Faster", "Peer's result", "traso's")
    for name, path in (("plain", plain), ("robust", robust)):
        model, images, labels = load(path, data, count)
        few = images[:128], labels[:128]
        if name == "plain":
            pgd_examples(images[:256], labels[:256])
        for steps in (20, 50) if name == "plain" else (10, 20, 50):
            pgd_accuracy(name, model, images, labels, steps)
        deepfools = {
            "torchattacks": torchattacks.DeepFool(for_peer(model)),
            "Foolbox": foolbox_deepfool(for_peer(model)),
        }
        nearest("deepfool", deepfools, name, model, *few)
        nearest("cw", {"torchattacks": torchattacks.CW(for_peer(model))}, name, model, *few)


if __name__ == "__main__":
    typer.run(main)
