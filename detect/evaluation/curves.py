"""ROC curves, and the area under them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.rates import Z


@dataclass(frozen=True)
class AUROC:
    value: float
    error: float  # DeLong's standard error

    @classmethod
    def of(cls, clean: Tensor, adversarial: Tensor) -> AUROC:
        """Estimate the chance that an example scores above a clean image. A tie counts half."""
        places = [_share_below(clean, adversarial), _share_below(adversarial, clean)]
        variance = sum(float(shares.var(correction=0)) / max(1, len(shares) - 1) for shares in places)
        return cls(float(places[0].mean()), variance**0.5)

    def __str__(self) -> str:
        low, high = max(0, self.value - Z * self.error), min(1, self.value + Z * self.error)
        return f"{self.value:.3f} ({low:.2f} to {high:.2f})"


def roc_curve(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Return rows of false-positive and true-positive rates, as the threshold falls through every score."""
    # scikit-learn's would add a second of imports to every tracked step that draws one.
    cuts = torch.cat([clean, adversarial]).unique().flip(0)
    rates = [1 - torch.searchsorted(own.sort().values, cuts).double() / len(own) for own in (clean, adversarial)]
    return F.pad(torch.stack(rates, 1), (0, 0, 1, 0))


def _share_below(others: Tensor, scores: Tensor) -> Tensor:
    others, scores = others.sort().values, scores.contiguous()
    below = torch.searchsorted(others, scores) + torch.searchsorted(others, scores, right=True)
    return below.double() / (2 * len(others))
