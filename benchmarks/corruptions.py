"""traso's common corruptions beside the package imagecorruptions-imaug: their images' statistics, and a race.

python -m benchmarks.corruptions statistics --data FOLDER [--count 8] [--kind NAME]
python -m benchmarks.corruptions race MODEL --data SOURCE [--count 40] [--more 1.15] [--own-constants]
"""

from collections.abc import Callable
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

import traso
from benchmarks.measuring import cpu_timed, for_peer, is_right, print_header, print_row
from traso.corruptions.corrupt import corrupt
from traso.corruptions.table import CORRUPTIONS, SEVERITIES
from traso.data.pixels import as_bytes, as_float
from traso.data.sources import read_dataset
from traso.models.pairing import images_for
from traso.rates import ClusteredRate, Rate

app = typer.Typer()


def by_peer(images: Tensor, kind: str, severity: int) -> Tensor:
    from imagecorruptions import corrupt as corrupt_one

    made = [corrupt_one(image, severity, kind) for image in as_bytes(images.permute(0, 2, 3, 1).numpy())]
    return as_float(torch.from_numpy(np.stack(made))).permute(0, 3, 1, 2)


def figures(corrupted: Tensor, clean: Tensor) -> Tensor:
    """The mean change, the RMS change, and the RMS difference between neighbouring pixels, in levels of 255."""
    change, detail = corrupted - clean, torch.cat([corrupted.diff(dim=axis).flatten() for axis in (2, 3)])
    return 255 * torch.stack([change.mean(), change.square().mean().sqrt(), detail.square().mean().sqrt()])


@app.command()
def statistics(
    data: Annotated[str, typer.Option()],
    model: str = "timm:resnet18.a1_in1k",
    count: int = 8,
    kind: Annotated[list[str] | None, typer.Option()] = None,
) -> None:
    """Compare the images at each severity. The model only says how they are brought to size."""
    sample = images_for(traso.load_model(model), read_dataset(data)).sample(count, seed=0)
    clean = sample.read()
    np.random.seed(0)  # noqa: NPY002
    print_header("Kind", "Severity", "Mean change", "RMS change", "Fine detail")
    for name in kind or CORRUPTIONS:
        for severity in SEVERITIES:
            ours = corrupt(clean, sample.keys, name, torch.full((count,), severity), seed=0)
            pairs = zip(figures(by_peer(clean, name, severity), clean), figures(ours, clean), strict=True)
            print_row([name, severity, *(f"{peer:.2f} / {own:.2f}" for peer, own in pairs)])


@app.command()
def race(
    model: str, data: Annotated[str, typer.Option()], count: int = 40, more: float = 1.15, own_constants: bool = False
) -> None:
    """Run the plain loop on `count` images, and traso on `more` times as many, since it tries one severity of five.

    Time goes with the inverse square of an interval's width, by which the speed-up is corrected for what is left.
    The package has only ImageNet's constants. With `own_constants`, its time is also set against the interval that
    all five severities give with traso's.
    """
    module = traso.load_model(model)
    test, plain = images_for(module, read_dataset(data)), for_peer(module)
    few, many = (test.sample(own, seed=0) for own in (count, round(more * count)))
    clean, images = few.read(), many.read()
    np.random.seed(0)  # noqa: NPY002

    def loop() -> Rate:
        made = (by_peer(clean, kind, severity) for kind in CORRUPTIONS for severity in SEVERITIES)
        return ClusteredRate.of(torch.stack([is_right(plain, own, few.labels) for own in made], 1))

    def ours(images: Tensor, labels: Tensor, severities: bool | str) -> Rate:
        found = traso.evaluate(module, images, labels, corruptions=severities).corruptions
        assert found
        return found.accuracy

    print_header("", "Images", "Accuracy", "Width of the interval", "CPU time")
    seconds, width = _timed_row("traso", len(many), lambda: ours(images, many.labels, True))
    peer_seconds, peer_width = _timed_row("plain loop", count, loop)
    widths = {"the loop's interval": peer_width}
    if own_constants:
        _, widths["that of all severities"] = _timed_row(
            "all severities", count, lambda: ours(clean, few.labels, "all")
        )
    for name, wanted in widths.items():
        print(f"\nFor {name}: {peer_seconds / seconds * (wanted / width) ** 2:.1f}×")


def _timed_row(name: str, count: int, run: Callable[[], Rate]) -> tuple[float, float]:
    """Print a row, and return its CPU time and the width of its interval."""
    rate, seconds = cpu_timed(run)
    width = rate.interval[1] - rate.interval[0]
    print_row([name, count, f"{rate.value:.1%}", f"{100 * width:.2f}", f"{seconds:.1f} s"])
    return seconds, width


if __name__ == "__main__":
    app()
