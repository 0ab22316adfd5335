"""What training minimises. Each loss gives one value an image; p is the softmax on it, and p′ on its example."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.attacks.losses import margin, pick, without
from traso.errors import InputError, look_up
from traso.functions import as_function, check_type, name_of, settings_of
from traso.search.strategy import Strategy
from traso.threats import Ball, Linf, Threat
from traso.training import examples
from traso.training.examples import Maker, kl_divergence
from traso.usercode import names_file, read_reference

_STANDARD = Strategy.standard(Linf(1))


@dataclass(frozen=True)
class Batch:
    """What a loss is given."""

    model: Callable[[Tensor], Tensor]  # raw pixels to float32 logits, in training mode
    images: Tensor
    examples: Tensor
    labels: Tensor
    done: Tensor  # the fraction of the run; a tensor, so that a replay sees it change. Users get a float
    label_smoothing: float = 0.0
    survival: Tensor | None = None
    augmented: Batch | None = None  # its views by AutoAugment, one after another, for a loss that asks for them

    def cross_entropy(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, self.labels, reduction="none", label_smoothing=self.label_smoothing)


def cross_entropy(batch: Batch) -> Tensor:
    return batch.cross_entropy(batch.model(batch.examples))


def trades(batch: Batch, beta: float = 6.0) -> Tensor:
    """CE(p) + β KL(p ‖ p′) (Zhang et al., 2019). The gradient flows through both."""
    return _trades(batch, batch.model(batch.images), beta)


def dajat(batch: Batch, beta: float = 11.0, consistency: float = 2.0) -> Tensor:
    """The mean of TRADES over an image and its views, plus their Jensen-Shannon divergence (Addepalli et al., 2022)."""
    parts = [batch, batch.augmented] if batch.augmented else [batch]
    logits = [part.model(part.images) for part in parts]
    losses = torch.cat([_trades(part, clean, beta) for part, clean in zip(parts, logits, strict=True)])
    log_p = torch.cat(logits).log_softmax(1)
    views = log_p.unflatten(0, (-1, len(batch.labels)))
    divergences = kl_divergence(log_p, views.logsumexp(0).repeat(len(views), 1))
    return (losses + consistency * divergences).view(len(views), -1).mean(0)


def _trades(batch: Batch, clean: Tensor, beta: float) -> Tensor:
    return batch.cross_entropy(clean) + beta * kl_divergence(clean.log_softmax(1), batch.model(batch.examples))


def mart(batch: Batch, lam: float = 5.0) -> Tensor:
    """CE(p′) − log(1 − the best wrong p′) + λ (1 − p of the label) KL(p ‖ p′) (Wang et al., 2020)."""
    log_p, logits = batch.model(batch.images).log_softmax(1), batch.model(batch.examples)
    rival = without(logits.log_softmax(1), batch.labels).amax(1).exp()
    doubt = 1 - pick(log_p, batch.labels).exp()
    # The authors' 1.0001 keeps the logarithm finite.
    return batch.cross_entropy(logits) - (1.0001 - rival).log() + lam * doubt * kl_divergence(log_p, logits)


def gairat(batch: Batch, lam: float = -1.0, burn_in: float = 59 / 120) -> Tensor:
    """CE(p′). After the burn-in, images weigh more the sooner the attack broke them (Zhang et al., 2021)."""
    assert batch.survival is not None
    # Equal to (1 + tanh u) / 2, which would cancel to zero.
    weights = torch.sigmoid(2 * (lam + 5 * (1 - 2 * batch.survival)))
    return cross_entropy(batch) * torch.where(batch.done >= burn_in, weights / weights.mean(), 1)


def mail(batch: Batch, slope: float = 10.0, bias: float = 0.5, burn_in: float = 75 / 120) -> Tensor:
    """CE(p′). After the burn-in, images weigh more the smaller their margin in p′ (Wang et al., 2021)."""
    logits = batch.model(batch.examples)
    weights = 3 * torch.sigmoid(slope * (margin(logits.detach().softmax(1), batch.labels) - bias))
    return batch.cross_entropy(logits) * torch.where(batch.done >= burn_in, weights, 1)


@dataclass(frozen=True)
class Objective:
    """A loss with its settings, and the attack that makes its examples."""

    name: str
    function: Callable[..., Tensor]  # (batch, **settings) -> a value for each image
    make: Maker | None = examples.pgd_attack  # None: the examples are the clean images
    uses_pgd: bool = True  # whether a strategy decides its examples
    strategy: Strategy = _STANDARD  # unless another is given or found, in multiples of the budget
    views: int = 0  # of each image by AutoAugment, which go through BatchNorm layers of their own
    threats: tuple[type[Threat], ...] = (Threat,)  # those that it can train under
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that were given
    is_own: bool = False  # a user's: it is never replayed, and is blamed for its errors
    source: str | None = None  # the fingerprint of a user's file

    def __post_init__(self) -> None:
        defaults = settings_of(self.function)
        for key, value in self.settings.items():
            if key not in defaults:
                raise InputError(
                    f"The loss {self.name} has no setting {key!r}. It has: {', '.join(defaults) or 'none'}."
                )
            check_type(self.name, key, value, defaults[key])
            if not self.is_own and not (math.isfinite(value) and (value >= 0 or defaults[key] < 0)):
                raise InputError(f"{key} of {self.name} cannot be {value!r}. Its default is {defaults[key]:g}.")

    @property
    def takes_noise(self) -> bool:
        """Whether its attack follows a strategy's `noise_size`."""
        return self.make is examples.pgd_attack

    def __call__(self, batch: Batch) -> Tensor:
        return self.function(batch, **self.settings)


OBJECTIVES = {
    objective.name: objective
    for objective in (
        Objective("clean", cross_entropy, None, uses_pgd=False),
        Objective("ce", cross_entropy),
        Objective("trades", trades, examples.trades_attack),
        Objective("dajat", dajat, examples.trades_attack, strategy=Strategy(1, 1, 2), views=2),
        Objective("mart", mart, examples.jittered_pgd),
        Objective("fat", cross_entropy, examples.fat_attack),
        Objective("gairat", gairat, examples.gairat_attack),
        Objective("mail", mail, examples.jittered_pgd),
        Objective("n-fgsm", cross_entropy, examples.n_fgsm, uses_pgd=False, threats=(Ball,)),
    )
}


def find_objective(spec: str | Callable[..., Tensor]) -> Objective:
    """The loss of this name, of FILE.py:NAME, or of this function."""
    if not isinstance(spec, str):
        return spec if isinstance(spec, Objective) else Objective(name_of(spec), as_function(spec), is_own=True)
    if names_file(spec):
        source, name = read_reference(spec)
        return Objective(
            f"{source.path.name}:{name}", as_function(source.load(name)), is_own=True, source=source.fingerprint
        )
    return look_up(spec, OBJECTIVES, "loss")
