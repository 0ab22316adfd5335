"""Selective and feature-based detection (Aldahdooh et al., 2021), with dense layers on pooled features."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.dnr import class_places, late_layers
from traso.detect.detectors.learning import interpolate
from traso.detect.detectors.view import View
from traso.seeds import seeded

_COVERAGE, _PENALTY, _NOISE = 0.9, 32, 0.05
_STEPS, _BATCH, _WIDTH = 300, 200, 128


def _dense(*widths: int) -> list[nn.Module]:
    pairs = pairwise(widths)
    return [part for pair in pairs for part in (nn.Linear(*pair), nn.BatchNorm1d(pair[1]), nn.ReLU())]


class _Classifier(nn.Module):
    """Gives class logits, auxiliary ones, and how willing it is to answer. The combiner has no auto-encoders."""

    def __init__(self, width: int, classes: int, branches: int) -> None:
        super().__init__()
        narrow = [min(max(width // share, 4), _WIDTH) for share in (2, 4, 16, 4, 2)]
        self.encoders = nn.ModuleList(
            nn.Sequential(*_dense(width, *narrow), nn.Linear(narrow[-1], width)) for _ in range(branches)
        )
        self.body = nn.Sequential(*_dense(width * max(1, branches), _WIDTH))
        self.main, self.auxiliary = nn.Linear(_WIDTH, classes), nn.Linear(_WIDTH, classes)
        self.selector, self.gate = nn.Sequential(*_dense(_WIDTH, _WIDTH)), nn.Linear(_WIDTH, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        branches = []
        for number, encoder in enumerate(self.encoders):
            noisy = self.training and number > 0
            inputs = features + _NOISE * torch.randn_like(features) if noisy else features
            output = (inputs + encoder(inputs)).abs()
            branches.append(output + _NOISE * torch.randn_like(output) if noisy else output)
        hidden = self.body(torch.cat(branches or [features], 1))
        return self.main(hidden), self.auxiliary(hidden), self.gate(self.selector(hidden) / 10).sigmoid()[:, 0]

    @torch.enable_grad()
    def learn(self, features: Tensor, labels: Tensor) -> _Classifier:
        optimizer = torch.optim.SGD(self.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)
        for _ in range(_STEPS):
            rows = torch.randperm(len(labels))[:_BATCH]
            logits, auxiliary, willing = self(features[rows].float())
            selective = (willing * F.cross_entropy(logits, labels[rows], reduction="none")).mean()
            selective += _PENALTY * (_COVERAGE - willing.mean()).relu() ** 2
            optimizer.zero_grad()
            ((selective + F.cross_entropy(auxiliary, labels[rows])) / 2).backward()
            optimizer.step()
        return self.double().eval().requires_grad_(False)


class Selective:
    """One minus the lowest rank of five signs of confidence, and one more if the combiner disagrees with the model."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self.layers, self.variant = list(layers), "SFAD-lite"

    def fit(self, fitting: Fitting) -> None:
        self.layers, labels = late_layers(fitting, self.layers), class_places(fitting, "sfad")
        self.classes, held = fitting.labels.unique(), torch.arange(len(labels)) % 4 == 0
        features = fitting.features(fitting.images, self.layers, cells=True)
        self.widths = [layer.shape[1] for layer in features]
        with seeded(fitting.seed, "sfad"):
            *first, combiner = self._untrained()
            first = [net.learn(layer[~held], labels[~held]) for net, layer in zip(first, features, strict=True)]
            votes = torch.cat([net(layer)[0].softmax(1) for net, layer in zip(first, features, strict=True)], 1)
            networks = [*first, combiner.learn(votes[~held], labels[~held])]
        self.weights = {str(number): dict(network.state_dict()) for number, network in enumerate(networks)}
        self.reference = self._signals([layer[held] for layer in features])[0].sort(0).values

    def score(self, view: View) -> Tensor:
        signals, classes = self._signals([layer.flatten(1) for layer in view.cells])
        shares = torch.linspace(0, 1, len(self.reference), dtype=torch.float64)
        ranks = [interpolate(signal, known, shares) for signal, known in zip(signals.T, self.reference.T, strict=True)]
        # Below the reference, ranks would all tie at zero.
        beyond = (self.reference[0] - signals).relu().amax(1)
        return 1 - torch.stack(ranks).amin(0) + beyond + (self.classes[classes] != view.predictions)

    def _signals(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        *first, combiner = self._networks
        outputs = [network(layer) for network, layer in zip(first, features, strict=True)]
        outputs.append(combiner(torch.cat([logits.softmax(1) for logits, _, _ in outputs], 1)))
        confidence, classes = outputs[-1][0].softmax(1).max(1)
        return torch.stack([*(willing for _, _, willing in outputs), confidence], 1), classes

    def _untrained(self) -> list[_Classifier]:
        classes = len(self.classes)
        first = [_Classifier(width, classes, 2) for width in self.widths]
        return [*first, _Classifier(len(first) * classes, classes, 0)]

    @cached_property
    def _networks(self) -> list[_Classifier]:
        with seeded("unused"):
            networks = [network.double().eval().requires_grad_(False) for network in self._untrained()]
        for number, network in enumerate(networks):
            network.load_state_dict(self.weights[str(number)])
        return networks
