"""Peak memory and time at ten times the images.

python -m benchmarks.scale --data SOURCE

SOURCE has 50,000 training images of 32 pixels. The large images are some of those, enlarged and saved as JPEG files.
The model is small-cnn, whose own memory and time hide the least.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import typer

from benchmarks.measuring import print_header, print_row
from traso.data.dataset import Split
from traso.data.decoding import to_image
from traso.data.sources import read_dataset

_STEPS = """
import-data {source} --out data.h5
attack --model ../model.h5 --data data.h5 --method fgsm --out set.h5
calibrate --adversarial set.h5 --fpr 0.1 --out detector.h5
detect --detector detector.h5 {subject}
evaluate --adversarial set.h5 --detector detector.h5 --attack fgsm --adaptive-limit 0
""".strip().splitlines()
# A child's peak counts the memory of the process that it was forked from, so a small one starts it.
_LAUNCHER = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL);"
_LAUNCHER += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"


def measure(command: str) -> tuple[float, float]:
    """The peak in MiB, and the seconds."""
    started, words = time.perf_counter(), [sys.executable, "-m", "traso", *command.split(), "--quiet"]
    done = subprocess.run([sys.executable, "-c", _LAUNCHER, *words], check=True, stdout=subprocess.PIPE)
    return int(done.stdout) / (1 << 20 if sys.platform == "darwin" else 1 << 10), time.perf_counter() - started


def save(split: Split, rows: np.ndarray, side: int) -> str:
    images, labels = split.images[rows], split.labels[rows]
    if side == 32:
        np.savez_compressed("images.npz", x=images.transpose(0, 2, 3, 1), y=labels)
        return "images.npz"
    for row, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        (folder := Path("images", str(label))).mkdir(parents=True, exist_ok=True)
        to_image(pixels).resize((side + 32 + row % 90, side + 32)).save(folder / f"{row}.jpg", quality=90)
    return "images"


def main(data: str = "cifar10") -> None:
    splits = read_dataset(data).splits
    print_header("Pixels", "Step", "Images", "Peak memory", "Ratio", "Time", "Ratio")
    for side, counts in ((32, (5000, 50_000)), (224, (400, 4000))):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            source = save(splits["test"], np.arange(counts[0]), side)
            recipe = (
                f"--arch small-cnn --input-size 3,{side},{side} --method standard --epochs 2 --batch-size 16 --lr 0.02"
            )
            measure(f"train --data {source} {recipe} --out model.h5 --no-track")
            found = []
            for count in counts:
                Path(str(count)).mkdir()
                with chdir(str(count)):
                    source = save(splits["train"], np.arange(count), side)
                    subject = "--data data.h5" if side == 32 else "--images images"
                    found.append([measure(step.format(source=source, subject=subject)) for step in _STEPS])
            for step, (small, short), (large, long) in zip(_STEPS, *found, strict=True):
                memory = [f"{small:,.0f} → {large:,.0f} MiB", f"{large / small:.2f}"]
                seconds = [f"{short:.1f} → {long:.1f} s", f"{long / short:.1f}"]
                print_row([side, f"`{step.split()[0]}`", f"{counts[0]:,} → {counts[1]:,}", *memory, *seconds])


if __name__ == "__main__":
    typer.run(main)
