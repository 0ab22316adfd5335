"""What harmless changes do to a detector's verdicts, on clean images and on examples."""

import torch
from torch import Tensor

from traso.data.images import Images
from traso.detect.detector import Detector
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.evaluation.result import Varied
from traso.evaluation.run import Varying
from traso.models.outputs import predict
from traso.runtime import Runtime

# What an upload does to a finished example. The other changes happen in the camera, before any attack.
IN_TRANSIT = ("jpeg", "webp", "resize")
# Each change costs a verdict an image. So many give a rate of 5% to ±1.4 points.
_MOST = 1000


def varying(runtime: Runtime, detector: Detector, report: Images, seed: int) -> Varying:
    """Make the function that changes and judges a sample of the `report` images, or their successful examples."""
    sample = report.sample(_MOST, seed).index

    def of_block(source: Images, pixels: Tensor, success: Tensor | None) -> dict[str, Varied]:
        tried = torch.isin(source.index, sample) & (True if success is None else success.cpu())
        kinds = VARIATIONS if success is None else IN_TRANSIT
        return {kind: judged(pixels, kind, tried) for kind in kinds}

    def judged(pixels: Tensor, kind: str, tried: Tensor) -> Varied:
        predictions, scores = torch.full(tried.shape, -1), torch.full(tried.shape, torch.nan, dtype=torch.float64)
        if tried.any():
            logits = runtime.logits(changed := vary(pixels[tried], kind, seed))
            predictions[tried], scores[tried] = predict(logits).cpu(), detector.scores(runtime, changed, logits)
        return Varied(tried.clone(), predictions, scores)

    return of_block
