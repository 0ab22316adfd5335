"""What attacks maximise. Each loss gives one value an image, from logits, labels and perhaps target classes."""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None]).squeeze(1)


def without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


def log_odds(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """The log-odds against the label, or for the target.

    Cross-entropy is the softplus of this, so the two rank points alike and their gradients point the same
    way. Unlike that of cross-entropy, this gradient does not vanish where the model is confident.
    """
    if targets is None:
        return without(logits, labels).logsumexp(1) - pick(logits, labels)
    return -log_odds(logits, targets)


def margin(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """The logit of the target, or of the best other class, less that of the label."""
    rival = without(logits, labels).amax(1) if targets is None else pick(logits, targets)
    return rival - pick(logits, labels)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Difference of logits ratio (Croce and Hein, 2020). It needs three classes, or four with targets."""
    top = logits.topk(3 if targets is None else 4).values
    return margin(logits, labels, targets) / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def success_margin(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """A margin that is above zero where the attack has succeeded: the label is beaten, or the target beats all."""
    value = margin(logits, labels) if targets is None else -margin(logits, targets)
    return value.nan_to_num(nan=torch.inf if targets is None else -torch.inf)


def likeliest_rivals(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """The wrong classes with the highest logits, best first."""
    return without(logits.nan_to_num(), labels).topk(min(count, logits.shape[1] - 1)).indices


LOSSES: dict[str, Loss] = {"ce": log_odds, "margin": margin, "dlr": dlr}
