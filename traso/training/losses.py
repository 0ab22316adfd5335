"""What training minimises. Each loss gives one value an image; p is the softmax on it, and p′ on its example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.losses import margin, pick, without
from traso.errors import look_up
from traso.training import examples
from traso.training.examples import Maker, kl_divergence
from traso.usercode import names_file, read_reference


@dataclass(frozen=True)
class Batch:
    model: Callable[[Tensor], Tensor]  # raw pixels to float32 logits, in training mode
    images: Tensor
    examples: Tensor
    labels: Tensor
    done: Tensor  # the fraction of the run; a tensor, so that a replay sees it change. Users get a float
    label_smoothing: float = 0.0
    survival: Tensor | None = None

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.labels, reduction="none", label_smoothing=self.label_smoothing)


def cross_entropy(batch: Batch) -> Tensor:
    return batch.cross_entropy(batch.model(batch.examples))


def trades(batch: Batch) -> Tensor:
    """CE(p) + 6 KL(p ‖ p′) (Zhang et al., 2019). The gradient flows through both."""
    clean = batch.model(batch.images)
    return batch.cross_entropy(clean) + 6 * kl_divergence(clean.log_softmax(1), batch.model(batch.examples))


def mart(batch: Batch) -> Tensor:
    """CE(p′) − log(1 − the best wrong p′) + 5 (1 − p of the label) KL(p ‖ p′) (Wang et al., 2020)."""
    log_p, logits = batch.model(batch.images).log_softmax(1), batch.model(batch.examples)
    rival = without(logits.log_softmax(1), batch.labels).amax(1).exp()
    doubt = 1 - pick(log_p, batch.labels).exp()
    # The authors' 1.0001 keeps the logarithm finite.
    return batch.cross_entropy(logits) - (1.0001 - rival).log() + 5 * doubt * kl_divergence(log_p, logits)


def gairat(batch: Batch) -> Tensor:
    """From epoch 60 of 120, images weigh more the sooner the attack broke them (Zhang et al., 2021)."""
    assert batch.survival is not None
    # Equal to (1 + tanh u) / 2, which would cancel to zero.
    weights = torch.sigmoid(2 * (-1 + 5 * (1 - 2 * batch.survival)))
    return cross_entropy(batch) * torch.where(batch.done >= 59 / 120, weights / weights.mean(), 1)


def mail(batch: Batch) -> Tensor:
    """After five eighths of the run, images weigh more the smaller their margin in p′ (Wang et al., 2021)."""
    logits = batch.model(batch.examples)
    weights = 3 * torch.sigmoid(10 * (margin(logits.detach().softmax(1), batch.labels) - 0.5))
    return batch.cross_entropy(logits) * torch.where(batch.done >= 75 / 120, weights, 1)


@dataclass(frozen=True)
class Objective:
    loss: Callable[[Batch], Tensor]
    make: Maker | None = examples.from_anywhere  # None: the examples are the clean images
    source: str | None = None  # the fingerprint of a user's file


OBJECTIVES = {
    "clean": Objective(cross_entropy, None),
    "ce": Objective(cross_entropy),
    "trades": Objective(trades, examples.trades_attack),
    "mart": Objective(mart, examples.from_nearby),
    "fat": Objective(cross_entropy, examples.friendly),
    "gairat": Objective(gairat, examples.counting_steps),
    "mail": Objective(mail, examples.from_nearby),
    "n-fgsm": Objective(cross_entropy, examples.n_fgsm),
}


def find_objective(name: str) -> Objective:
    if names_file(name):
        source, function = read_reference(name)
        return Objective(source.load(function), source=source.fingerprint)
    return look_up(name, OBJECTIVES, "loss")
