"""What the benchmarks share: a model named on the command line, a clock, and Markdown tables."""

import io
import json
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from traso.cli.app import run
from traso.data.sources import read_dataset
from traso.models.copying import copy_model
from traso.models.pairing import images_for
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.model import read_model
from traso.torch_internals.settings import has_native_bfloat16

PEER_BATCH = 128


def load(model_artifact: Path, data: str, count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and the first test images, which are the ones that published figures use."""
    model = read_model(Artifact.open(model_artifact))
    images = images_for(model, read_dataset(data))[:count]
    return model, images.read(), images.labels


def run_command(*arguments: object) -> dict[str, Any]:
    """In this process. Returns its record."""
    with redirect_stdout(io.StringIO()) as printed:
        if status := run([str(argument) for argument in arguments]):
            raise SystemExit(status)
    return json.loads(printed.getvalue())


def timed[T](work: Callable[[], T], repeats: int = 1) -> tuple[T, float]:
    """The result, and the shortest time."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def cpu_timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the processor's time, which other jobs hardly move. Peers' warnings are left out."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        return work(), time.process_time() - start


def in_batches(attack: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([attack(*pair) for pair in zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True)])


@torch.no_grad()
def is_right(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(PEER_BATCH)]) == labels


def for_peer(model: nn.Module) -> nn.Module:
    """Peers leave gradients and modes behind."""
    return copy_model(model).eval()


def print_header(*columns: str) -> None:
    native = has_native_bfloat16(torch.device("cpu"))
    print(f"\ntorch {torch.__version__}, {torch.get_num_threads()} threads, native bfloat16: {native}\n")
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def times(peer: float, ours: float) -> list[str]:
    return [*(f"{s:.2f} s" if s >= 0.2 else f"{1000 * s:.1f} ms" for s in (peer, ours)), f"**{peer / ours:.1f}×**"]
