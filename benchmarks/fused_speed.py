"""`calibrate --method fused` and its verdicts, beside those of an earlier release, in processor time.

python -m benchmarks.fused_speed MODEL.h5 CHECKOUT --data SOURCE

CHECKOUT holds the earlier release's source, and MODEL.h5 is a model that it can open. The two releases take turns.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer

from benchmarks.measuring import print_header, print_row, times
from traso.data.sources import read_dataset
from traso.models.pairing import images_for
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.model import read_model

# It keeps to what both releases offer.
_PROGRAM = """
import sys, time, torch, traso
model, (images, labels, others) = traso.load_model(sys.argv[1]), torch.load(sys.argv[2])
calibrate, start = traso.calibrate, time.process_time()
guard = calibrate(model, images, labels, method="fused", fpr=float(sys.argv[3]))
print(time.process_time() - start)
guard(others[:1])
start = time.process_time()
guard(others)
print(time.process_time() - start)
"""


def main(
    model: Path, checkout: Path, data: str = "cifar10", limit: int = 400, count: int = 2000, fpr: float = 0.05
) -> None:
    """Calibrate on `limit` images, and judge `count` others."""
    images = images_for(read_model(Artifact.open(model)), read_dataset(data))
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    own, others = images[:limit], images[limit : limit + count]
    with TemporaryDirectory() as folder:
        torch.save((own.read(), own.labels, others.read()), pixels := Path(folder) / "pixels.pt")

        def seconds(source: Path) -> list[float]:
            command = [sys.executable, "-c", _PROGRAM, str(model.resolve()), str(pixels), str(fpr)]
            printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source)})
            return [float(line) for line in printed.split()]

        earlier, now = seconds(checkout.resolve()), seconds(Path(__file__).resolve().parents[1])
    print_header("Work", "Earlier", "Now", "Faster")
    for work, *pair in zip((f"calibrate, {len(own)} images", f"detect, {len(others)}"), earlier, now, strict=True):
        print_row([work, *times(*pair)])


if __name__ == "__main__":
    typer.run(main)
