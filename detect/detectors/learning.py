"""Small statistical models. scikit-learn fits most; they are kept as arrays and applied in torch, with gradients."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.errors import InputError
from traso.seeds import generator

Arrays = dict[str, Tensor]
# With fewer images a class than this, class means would only remember the images.
_FEWEST_FOR_A_MEAN = 5
_HIDDEN, _BATCH, _RATE, _DECAY = 32, 256, 0.02, 4e-3
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 20, 200, 700


def fit_logistic(benign: Tensor, adversarial: Tensor) -> Arrays:
    """Fit a logistic regression on standardised features, with the penalty chosen by cross-validation."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    features, targets = labelled(benign, adversarial)
    mean, scale = features.mean(0), features.std(0).clamp_min(1e-12)
    search = GridSearchCV(LogisticRegression(max_iter=1000), {"alpha": [100, 1, 0.01]}, scoring="neg_log_loss", cv=3)
    search.fit(((features - mean) / scale).numpy(), targets.numpy())
    return {"mean": mean, "weights": torch.from_numpy(search.best_estimator_.coef_[0]) / scale}


def apply_logistic(model: Mapping[str, Tensor], features: Tensor) -> Tensor:
    return (features - model["mean"]) @ model["weights"]


def labelled(benign: Tensor, adversarial: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of both, less any that are not finite, and 1 for the adversarial ones."""
    benign, adversarial = (rows[rows.isfinite().all(1)] for rows in (benign, adversarial))
    check_enough(len(benign), len(adversarial))
    return torch.cat([benign, adversarial]), (torch.arange(len(benign) + len(adversarial)) >= len(benign)).long()


def check_enough(benign: int, adversarial: int) -> None:
    if min(benign, adversarial) < 3:
        raise InputError(
            f"Cannot learn from {benign} clean images and {adversarial} successful examples. "
            "Give more test images, or use `method` dual."
        )


def fit_gaussians(features: Tensor, labels: Tensor | None = None) -> Arrays:
    """Fit a mean for each class, and one covariance for all, shrunk as Ledoit and Wolf do."""
    if labels is None or len(labels) < _FEWEST_FOR_A_MEAN * len(labels.unique()):
        labels = torch.zeros(len(features), dtype=torch.long)
    classes, places = labels.unique(return_inverse=True)
    means = torch.stack([features[places == place].mean(0) for place in range(len(classes))])
    variances, axes = torch.linalg.eigh(_shrunk_covariance(features - means[places]))
    whitening = axes * variances.clamp_min(1e-10 * variances[-1] + 1e-30).rsqrt()
    return {"classes": classes, "centres": means @ whitening, "whitening": whitening}


def _shrunk_covariance(centred: Tensor) -> Tensor:
    """Ledoit and Wolf's estimate (2004). Importing scikit-learn for it would take seconds."""
    count, width = centred.shape
    sample = centred.T @ centred / count
    sphere = sample.trace() / width * torch.eye(width, dtype=sample.dtype)
    error = (centred.square().sum(1).square().mean() - sample.square().sum()) / count
    return sample.lerp(sphere, (error / (sample - sphere).square().sum()).nan_to_num().clamp(0, 1))


def squared_distances(gaussians: Mapping[str, Tensor], features: Tensor) -> Tensor:
    """Mahalanobis distances to each mean."""
    return squared_gaps(features @ gaussians["whitening"], gaussians["centres"])


def squared_gaps(rows: Tensor, others: Tensor) -> Tensor:
    return (rows.square().sum(1, keepdim=True) - 2 * rows @ others.T + others.square().sum(1)).clamp_min(0)


def interpolate(values: Tensor, knots: Tensor, heights: Tensor) -> Tensor:
    """Interpolate linearly between rising knots, and level beyond them."""
    values = values.clamp(knots[0], knots[-1])
    right = torch.searchsorted(knots.contiguous(), values.detach().contiguous()).clamp(1, len(knots) - 1)
    share = (values - knots[right - 1]) / (knots[right] - knots[right - 1]).clamp_min(1e-300)
    return heights[right - 1].lerp(heights[right], share)


@torch.enable_grad()
def fit_networks(features: Tensor, targets: Tensor, seen: Tensor, seed: int) -> Arrays:
    """Fit a network of one hidden layer for each column of `seen`, on its rows. Both classes weigh the same."""
    random, count, width = generator(seed, "networks"), seen.shape[1], features.shape[1]
    layers = {
        "inner": torch.randn(count, width, _HIDDEN, generator=random) / (2 * width**0.5),
        "inner_bias": torch.zeros(count, _HIDDEN),
        "outer": torch.randn(count, _HIDDEN, generator=random) / _HIDDEN**0.5,
        "outer_bias": torch.zeros(count),
    }
    optimizer = torch.optim.Adam([array.requires_grad_() for array in layers.values()], weight_decay=_DECAY)
    steps = min(max(_EPOCHS * len(features) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)
    chances = 1 / targets.long().bincount()[targets.long()]
    batches = torch.multinomial(chances, steps * _BATCH, replacement=True, generator=random).view(steps, _BATCH)
    features, wanted = features.float(), targets[:, None].float().expand_as(seen)
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
        optimizer.zero_grad()
        losses = F.binary_cross_entropy_with_logits(
            apply_network(layers, features[rows]), wanted[rows], reduction="none"
        )
        (losses * seen[rows]).mean(0).sum().backward()
        optimizer.step()
    return {key: array.detach().double() for key, array in layers.items()}


def apply_network(layers: Mapping[str, Tensor], features: Tensor) -> Tensor:
    """Apply several networks of one hidden layer at once: a column for each."""
    hidden = F.relu(torch.einsum("nf,kfh->nkh", features, layers["inner"]) + layers["inner_bias"])
    return (hidden * layers["outer"]).sum(2) + layers["outer_bias"]
