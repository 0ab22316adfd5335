"""Check a GPU's results against the CPU's, and time PGD-10 on it beside torchattacks. It needs no MLflow.

python -m benchmarks.gpu MODEL.h5 --data SOURCE
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torchattacks
import typer
from torch import Tensor

from benchmarks.measuring import for_peer, load, print_header, print_row, timed, times
from traso.attacks.pgd import pgd
from traso.attacks.task import Task
from traso.data.images import Images
from traso.models.outputs import predict
from traso.runtime import Runtime, RuntimeOptions
from traso.threats import STANDARD

_CHECKED = 64


def main(model: Path, data: str = "cifar10", device: str = "cuda", count: int = 4096, compiled: bool = False) -> None:
    classifier, images, labels = load(model, data, count)
    source = Images.of(images, labels)
    here, cpu = (Runtime(classifier, source, RuntimeOptions(name)) for name in (device, "cpu"))

    def logits_and_broken(runtime: Runtime) -> tuple[Tensor, int]:
        pixels, own = images[:_CHECKED].to(runtime.device), labels[:_CHECKED].to(runtime.device)
        attacked = runtime.logits(pgd(Task(runtime, pixels, own, STANDARD)))
        return runtime.logits(pixels).cpu(), int((predict(attacked) != own).sum())

    (logits, broken), (expected, expected_broken) = map(logits_and_broken, (here, cpu))
    error = float((logits - expected).abs().max())
    print(f"Largest error in a logit: {error:.1e}. Wrong after PGD-10: {broken}, and {expected_broken} on the CPU.")
    if error > 1e-3 or abs(broken - expected_broken) > 2:
        raise typer.Exit(1)

    images, labels, random = images.to(device), labels.to(device), torch.Generator(device)
    peer = torchattacks.PGD(for_peer(classifier).to(device), 8 / 255, 2 / 255, 10)

    def accuracy_and_seconds(attack: Callable[[Tensor, Tensor], Tensor], size: int) -> tuple[str, float]:
        def work() -> Tensor:
            examples = torch.cat([attack(*pair) for pair in zip(images.split(size), labels.split(size), strict=True)])
            examples[-1].cpu()  # Waits for the device.
            return examples

        examples, seconds = timed(work, repeats=2)
        return f"{float((predict(here.logits(examples)) == labels).float().mean()):.1%}", seconds

    def own(runtime: Runtime, pixels: Tensor, truth: Tensor) -> Tensor:
        return pgd(Task(runtime, pixels, truth, STANDARD, random))

    print_header(f"PGD-10 on {len(images)} images", "torchattacks", "traso", "Faster", "Peer's accuracy", "traso's")
    for size in (128, 1024):
        theirs, peer_seconds = accuracy_and_seconds(peer, size)
        for compiling in (None, True) if compiled else (None,):
            runtime = Runtime(classifier, source, RuntimeOptions(device, batch_size=size, compile=compiling))
            runtime.expect(0)
            ours, seconds = accuracy_and_seconds(partial(own, runtime), size)
            print_row(
                [f"batches of {size}{', --compile' * bool(compiling)}", *times(peer_seconds, seconds), theirs, ours]
            )


if __name__ == "__main__":
    typer.run(main)
