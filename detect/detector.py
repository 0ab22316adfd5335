"""The dual-threshold detector."""

from dataclasses import dataclass

import torch
from torch import Tensor

from traso.detect.guarantee import fpr_bound
from traso.detect.transforms import Transform


@dataclass(frozen=True)
class Thresholds:
    """An image is benign only if lower ≤ distance ≤ upper."""

    reference: Tensor  # the clean calibration distances, sorted
    lower_count: int  # the rank of the lower threshold; 0 for none
    upper_count: int  # the rank of the upper one, from the top

    @classmethod
    def of(cls, distances: Tensor, lower_count: int, upper_count: int) -> "Thresholds":
        return cls(_ordered(distances).sort().values, lower_count, upper_count)

    @classmethod
    def place(cls, distances: Tensor, tail_count: int, lower_share: float) -> "Thresholds":
        """Give the lower tail its share of the count. Unless that share is zero, each tail gets one at least."""
        lower = min(max(round(lower_share * tail_count), 1), tail_count - 1) if lower_share else 0
        return cls.of(distances, lower, tail_count - lower)

    @property
    def lower(self) -> float:
        return float(self.reference[self.lower_count - 1]) if self.lower_count else 0.0

    @property
    def upper(self) -> float:
        return float(self.reference[-self.upper_count])

    @property
    def fpr_bound(self) -> float:
        return fpr_bound(self.lower_count + self.upper_count, len(self.reference))

    def side(self, distances: Tensor) -> Tensor:
        """−1 for too robust, 0 for benign, and 1 for too fragile or not a number."""
        return (~(distances <= self.upper)).to(torch.int8) - (distances < self.lower).to(torch.int8)

    def flags(self, distances: Tensor) -> Tensor:
        return self.side(distances) != 0

    def suspicion(self, distances: Tensor) -> Tensor:
        """One score for a ROC curve: minus the rank in the nearer tail."""
        distances = _ordered(distances)
        from_top = len(self.reference) - torch.searchsorted(self.reference, distances)
        from_bottom = torch.searchsorted(self.reference, distances, right=True)
        return -(torch.minimum(from_bottom, from_top) if self.lower_count else from_top)


def _ordered(distances: Tensor) -> Tensor:
    return distances.nan_to_num(nan=torch.inf, posinf=torch.inf).contiguous()


@dataclass(frozen=True)
class Detector:
    transform: Transform
    thresholds: Thresholds
    fpr: float  # the rate that was asked for
    shape: tuple[int, ...]  # of the images that it was calibrated on
