"""`detect` with the dual threshold, beside two plain float32 passes.

python -m benchmarks.detect_speed MODEL.h5 --data SOURCE
"""

from functools import partial
from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks.measuring import PEER_BATCH, for_peer, load, print_header, print_row, timed, times
from traso.data.images import Images
from traso.detect.calibration.calibrator import calibrate
from traso.detect.detection import detect
from traso.detect.detector import Fitted
from traso.detect.detectors.distance import kl_divergence
from traso.detect.detectors.dual import Dual
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.transforms.table import Transform
from traso.runtime import Runtime

_CALIBRATION = 2000


def main(model: Path, data: str = "cifar10", count: int = 10_000, transform: str = "translate:4") -> None:
    classifier, pixels, labels = load(model, data, count)
    images = Images.of(pixels, labels)
    held = Images.of(pixels[:_CALIBRATION].flip(3), labels[:_CALIBRATION])
    detector = calibrate(Runtime(classifier, held), Fitted(DetectionMethod("dual"), Dual(transform)), held).detector()
    plain, moved = for_peer(classifier), Transform.parse(transform)

    @torch.no_grad()
    def peer(size: int) -> Tensor:
        distances = [kl_divergence(plain(batch), plain(moved(batch))) for batch in pixels.split(size)]
        return detector.thresholds.flags(torch.cat(distances))

    ours, seconds = timed(lambda: detect(Runtime(classifier, images), detector, images).flagged, repeats=2)
    print_header(f"{len(images)} images", "Peer", "traso", "Faster", "Verdicts that differ")
    for name, size in ((f"batches of {PEER_BATCH}", PEER_BATCH), ("an image at a time", 1)):
        theirs, peer_seconds = timed(partial(peer, size), repeats=2 if size > 1 else 1)
        print_row([name, *times(peer_seconds, seconds), int((theirs != ours).sum())])


if __name__ == "__main__":
    typer.run(main)
