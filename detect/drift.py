"""Whether a batch's scores are still those of the calibration images.

The batch is compared with the calibration scores as a second sample, by ranks. A test of its p-values against the
uniform distribution would take the calibration's own sampling error, or its ties, for drift once the batch is large.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.special import betaln, kolmogorov
from torch import Tensor

from traso.data.images import Images
from traso.data.near_copies import near_copy_groups, shrunk
from traso.data.pixels import Array, as_bytes, as_float
from traso.data.splits import leading_rows
from traso.detect.calibration.thresholds import ordered
from traso.detect.detection import UNREAD, Verdicts
from traso.detect.detector import Detector

log = logging.getLogger(__name__)
# The chance that a batch from the calibration images' source is said to have drifted.
LEVEL = 0.01
FEWEST = 20
# The shares of the calibration scores, at each end, beyond which the batch is counted. The last is the whole tail.
_DEPTHS = (0.002, 0.02, 0.1)
# Each test's share of the level: that of the whole distribution, and that of a tail at one depth.
_OF_WHOLE, _OF_TAIL = 1 / 2, 1 / (4 * len(_DEPTHS))
# Scores that differ by this share are tied, since float32 rounds differently in each size of batch.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Drift:
    """How a batch's scores differ from the calibration images'. It is true if they do.

    Attributes:
        kind: "none"; "tail" if there are too many extreme scores and the rest are as before; else "bulk".
        p_value: The chance of so large a difference without drift. None for too few images to tell.
        share: Of the images, about how many have moved. Zero without drift.
        count: The images that were compared.
    """

    kind: Literal["none", "tail", "bulk"]
    p_value: float | None
    share: float
    count: int

    def __bool__(self) -> bool:
        return self.kind != "none"

    def __str__(self) -> str:
        if not self:
            return "too few images" if self.p_value is None else "none"
        return f"only a tail, about {self.share:.1%}" if self.kind == "tail" else "the bulk has moved"

    def metrics(self) -> dict[str, float | None]:
        found = {"drift": bool(self), "drift_bulk": self.kind == "bulk", "drift_tail": self.kind == "tail"}
        return found | {"drift_share": self.share, "drift_p_value": self.p_value}


class Seen(NamedTuple):
    """What a guard keeps of an image, in order to measure drift later."""

    score: float
    thumbnail: Array


def seen_drift(calibration: Tensor, seen: Sequence[Seen]) -> Drift:
    scores = torch.tensor([own.score for own in seen], dtype=torch.float64)
    return drift_of(calibration, scores, lambda: Images.of(np.stack([own.thumbnail for own in seen])))


def keeping_thumbnails(images: Images) -> tuple[Images, dict[int, Array]]:
    """Return the same images, and a dict that gets each row's thumbnail as it is read, so none is decoded twice."""
    kept: dict[int, Array] = {}

    def fetch(rows: Array) -> Array:
        pixels = images.fetch(rows)
        small = shrunk(as_float(torch.from_numpy(pixels))).clamp(0, 1)
        kept.update(zip(rows.tolist(), as_bytes(small.numpy()), strict=True))
        return pixels

    return replace(images, fetch=fetch), kept


def batch_drift(detector: Detector, images: Images, found: Verdicts) -> Drift:
    """Measure drift on the images that could be read. A method scores those that it learnt from too kindly."""
    usable = (found.side[: len(images)] != UNREAD) & ~torch.isin(images.keys, detector.fitted.keys)
    return drift_of(detector.thresholds.reference, found.distance[: len(images)][usable], lambda: images[usable])


def drift_of(calibration: Tensor, scores: Tensor, images: Callable[[], Images]) -> Drift:
    """Measure drift, which must also show with near-copies counted once. Only then are the images read."""
    if not (drift := measure_drift(calibration, scores)):
        return drift
    batch = images()
    if len(rows := leading_rows(batch, near_copy_groups(batch))) < FEWEST:
        log.warning("These %d images are near-copies of %d, as from a stuck camera.", len(scores), len(rows))
    return measure_drift(calibration, scores[rows])


def measure_drift(calibration: Tensor, scores: Tensor) -> Drift:
    """Test the scores of independent images against the calibration images', as a whole and in each tail."""
    if (count := len(scores)) < FEWEST:
        return Drift("none", None, 0.0, count)
    calibration, scores = (ordered(own.double()).clamp(-1e300, 1e300) for own in (calibration, scores))
    gap, p_value = _kolmogorov_smirnov(calibration, scores)
    p_value, heavy = min(1.0, p_value / _OF_WHOLE), dict[int, float]()
    for sign, depth in product((1, -1), _DEPTHS):
        excess, own = _tail_test(sign * calibration, sign * scores, depth)
        p_value = min(p_value, own / _OF_TAIL)
        if own / _OF_TAIL <= LEVEL:
            heavy[sign] = max(excess, heavy.get(sign, 0))
    if p_value > LEVEL:
        return Drift("none", p_value, 0.0, count)
    if not 0 < (excess := sum(heavy.values())) < 0.5:
        return Drift("bulk", p_value, max(gap, min(excess, 1.0)), count)
    # A heavy tail thins all the rest, so the rest is judged without it.
    for sign in heavy:
        ends = sign * calibration
        calibration, scores = (own[~_in_tail(ends, sign * own, _DEPTHS[-1])] for own in (calibration, scores))
    if len(scores) and _kolmogorov_smirnov(calibration, scores)[1] > LEVEL:
        return Drift("tail", p_value, excess, count)
    return Drift("bulk", p_value, gap, count)


def _kolmogorov_smirnov(calibration: Tensor, scores: Tensor) -> tuple[float, float]:
    """The largest gap between the two distribution functions, and its p-value. Ties only make that larger."""
    n, m = len(calibration), len(scores)
    below = torch.arange(m, dtype=torch.float64) / m
    gap = max(float((_beaten(sign * calibration, sign * scores).sort().values / n - below).max()) for sign in (1, -1))
    return gap, float(kolmogorov(gap * math.sqrt(n * m / (n + m))))


def _tail_test(calibration: Tensor, scores: Tensor, depth: float) -> tuple[float, float]:
    """The share of the scores by which the upper tail is too heavy, and its p-value."""
    n, m, beyond = len(calibration), len(scores), int(_in_tail(calibration, scores, depth).sum())
    usual = (rank := math.ceil(depth * n)) / (n + 1)
    return (beyond / m - usual) / (1 - usual), _exceedance_chance(beyond, m, rank, n)


def _in_tail(calibration: Tensor, scores: Tensor, depth: float) -> Tensor:
    return _beaten(calibration, scores) > len(calibration) - math.ceil(depth * len(calibration))


def _beaten(calibration: Tensor, scores: Tensor) -> Tensor:
    """For each score, how many calibration scores are clearly lower."""
    calibration = calibration.sort().values
    spread = float(calibration[-1 - len(calibration) // 10] - calibration[len(calibration) // 10])
    return torch.searchsorted(calibration, scores - _ROUNDING * scores.abs().clamp_max(spread)).double()


def _exceedance_chance(beyond: int, m: int, rank: int, n: int) -> float:
    """The chance that `beyond` or more of m new scores are above the one of n that has this rank from the top.

    That is so if fewer than `rank` of the highest `rank + beyond − 1` in all are old ones, which is hypergeometric.
    """
    if not beyond:
        return 1.0
    top, old = rank + beyond - 1, np.arange(max(0, rank + beyond - 1 - m), rank)
    return float(np.exp(_log_choose(n, old) + _log_choose(m, top - old) - _log_choose(n + m, top)).sum())


def _log_choose(n: int, k: Any) -> Any:
    return -math.log1p(n) - betaln(n - k + 1, k + 1)
