"""How far a transformation moves the classifier's output."""

from collections.abc import Sequence

import torch
from torch import Tensor


def kl_divergence(logits: Tensor, other: Tensor) -> Tensor:
    """KL(P ‖ Q) of the two softmaxes, in float64 on the CPU.

    The usual sum cancels to zero or below for a confident model, just where the lower threshold works.
    With d = log q − log p, each term p (e^d − 1 − d) is positive, and they add up to the same.
    """
    log_p, log_q = (values.cpu().double().log_softmax(1) for values in (logits, other))
    p, d = log_p.exp(), (log_q - log_p).masked_fill(log_p.isneginf(), 0)
    terms = torch.where(d > 1, log_q.exp() - p - p * d, p * (d.clamp_max(1).expm1() - d))
    # A class that both rule out with a logit of −∞ adds nothing.
    return torch.where(log_p.isneginf(), log_q.exp(), terms).sum(1)


def joint_distance(distances: Sequence[Tensor]) -> Tensor:
    """Join the distances under several transformations by their geometric mean, in which their scales do not matter."""
    if len(distances) == 1:
        return distances[0]
    return torch.stack(list(distances)).clamp_min(1e-300).log().mean(0).exp()
