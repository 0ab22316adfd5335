"""Models that decide as a linear one does, so that the right answer is known, but whose gradients say little."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from tests.models import Linear, Wrapped, robust_by_closed_form

LINEAR = Linear(classes=2, shape=(1, 20, 20), count=30)
# The score moves only this near the boundary, so an attack has to cross flat ground.
EDGE = 0.02


def flat(function):
    """The lead of class 1 goes through a rising function that keeps its sign."""
    return Wrapped(LINEAR.model, after=lambda z: F.pad(function(z.diff()), (1, 0)))


def by_relus(relu):
    return lambda s: EDGE - relu(2 * EDGE - relu(s + EDGE))


def in_place(s):
    s.relu_()
    return s


def untraceable(s):
    return by_relus(F.relu)(s) if s.isfinite().all() else s


def by_maximum(maximum):
    def at_least(s):
        return maximum(torch.stack([s, torch.full_like(s, -EDGE)], 2)[:, :, None]).flatten(1)

    return lambda s: -at_least(-at_least(s))


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.edge = LINEAR.model, EDGE

    def forward(self, images):
        s = self.model(images).diff()
        return F.pad(self.edge - torch.relu(2 * self.edge - torch.relu(s + self.edge)), (1, 0))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        # torch 2.16 has no public way to make one, and earlier releases do.
        return torch.jit._script.script(Ramp())


def averaged(z):
    return torch.stack([(z * scale).softmax(1) for scale in (300, 1000, 3000)]).mean(0).clamp_min(1e-30).log()


FLAT = {
    "nn.ReLU": lambda: flat(by_relus(nn.ReLU(inplace=True))),
    "torch.relu": lambda: flat(by_relus(torch.relu)),
    "relu_ as a statement": lambda: flat(by_relus(in_place)),
    "untraceable": lambda: flat(untraceable),
    "TorchScript": scripted,
    "where": lambda: flat(lambda s: torch.where(s > 0, 1.0, -1.0)),
    "clamp": lambda: flat(lambda s: s.clamp(-EDGE, EDGE)),
    "relu6": lambda: flat(lambda s: F.relu6(3 * s / EDGE + 3) - 3),
    "tanh": lambda: flat(lambda s: (1e3 * s).tanh()),
    "sigmoid": lambda: flat(lambda s: (1e4 * s).sigmoid() - 0.5),
    "sign": lambda: flat(torch.sign),
    "threshold": lambda: flat(lambda s: (s >= 0).float() - 0.5),
    "max-pooling": lambda: flat(by_maximum(nn.MaxPool2d((1, 2)))),
    "adaptive max-pooling": lambda: flat(by_maximum(nn.AdaptiveMaxPool2d(1))),
    "maxout": lambda: flat(by_maximum(lambda pairs: pairs.max(3).values)),
    "averaged ensemble": lambda: Wrapped(LINEAR.model, after=averaged),
}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", FLAT)
def test_the_ensemble_crosses_flat_ground(name, norm):
    eps = LINEAR.middle_budget(norm)
    result = traso.evaluate(FLAT[name](), LINEAR.images, LINEAR.labels, eps=eps, norm=norm)
    assert torch.equal(result.robust(result.budget), LINEAR.radius(norm) > eps)
    # The survivors never leave the flat ground, so nothing shows how near they are.
    assert "unmoved" in result.findings
    assert not result.reliable


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_faint_gradient_that_points_the_wrong_way_is_not_followed(norm):
    eps = LINEAR.middle_budget(norm)
    model = flat(lambda s: by_relus(F.relu)(s) - 1e-4 * s)
    result = traso.evaluate(model, LINEAR.images, LINEAR.labels, eps=eps, norm=norm)
    assert torch.equal(result.robust(result.budget), LINEAR.radius(norm) > eps)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x.sqrt() ** 2,
        lambda x: (x**0.4) ** 2.5,
        lambda x: torch.where(x > 0.5, (x - 0.5).sqrt() ** 2 + 0.5, x),
        lambda x: x + 0 * x.diff(append=x[..., :1]).square().sqrt(),
    ],
)
def test_gradients_that_are_not_finite_hide_nothing(before):
    images = LINEAR.images * (torch.arange(20) % 4 == 0)
    labels = LINEAR.model(images).argmax(1)
    eps = _splitting_budget(images, labels)
    truth = robust_by_closed_form(LINEAR.model[1], images, labels, eps)
    model = Wrapped(LINEAR.model, before)
    result = traso.evaluate(model, images, labels, eps=eps)
    assert torch.equal(result.robust(result.budget), truth)
    assert result.reliable
    assert torch.equal(traso.attack(model, images, labels, "fgsm", eps=eps)["success"], ~truth)


def _splitting_budget(images, labels):
    """The least of a few budgets at which a third of the images break."""
    sizes = torch.logspace(-3, 0, 60).tolist()
    return next(
        eps for eps in sizes if robust_by_closed_form(LINEAR.model[1], images, labels, eps).float().mean() < 0.67
    )


@pytest.mark.parametrize(
    "threshold", [lambda x: (x >= 0.5).to(x.dtype), lambda x: (1e5 * (x - 0.5)).sigmoid(), lambda x: x.round()]
)
def test_a_threshold_on_the_pixels_gives_the_exact_figure(threshold):
    layer, eps = LINEAR.model[1], 0.004
    model = Wrapped(LINEAR.model, threshold)
    images = LINEAR.images.where(((LINEAR.images - 0.5).abs() - eps).abs() > 1e-3, 0.55)
    labels = model(images).argmax(1)
    against = (layer.weight[1 - labels] - layer.weight[labels]).sign().view_as(images)
    truth = model(images + eps * against).argmax(1) == labels
    assert 5 < truth.sum() < 25
    result = traso.evaluate(model, images, labels, eps=eps)
    assert torch.equal(result.robust(result.budget), truth)
    assert result.reliable
