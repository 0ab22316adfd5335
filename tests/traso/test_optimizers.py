"""Muon against its definition, and the optimisers' rates against the scale of a model's weights."""

import copy

import pytest
import torch
from torch import nn

from traso.seeds import generator
from traso.training.methods import make_recipe
from traso.training.muon import Muon, orthogonalize
from traso.training.optimizers import Optimizer


@pytest.mark.parametrize("shape", [(12, 12), (8, 72), (40, 6)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_orthogonalizing_keeps_the_singular_vectors(shape, dtype, tolerance):
    matrices = torch.randn(3, *shape, generator=generator(0))
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left @ values.diag_embed() @ right
    assert (orthogonalize(matrices.to(dtype)) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_is_the_rate_times_each_filters_size(layout):
    sizes = torch.linspace(1, 5, 8).view(-1, 1, 1, 1)
    weight = nn.Parameter((sizes * torch.randn(8, 30, 3, 3, generator=generator(0))).to(memory_format=layout))
    before, weight.grad = weight.detach().clone(), torch.randn(weight.shape, generator=generator(1))
    Muon([weight], 0.9, 0, torch.float32).step(torch.tensor(0.02))
    moved = (weight.detach() - before).flatten(1)
    assert (moved.norm(dim=1) / before.flatten(1).norm(dim=1)).tolist() == pytest.approx([0.02] * 8, rel=0.3)
    assert torch.cosine_similarity(moved, weight.grad.flatten(1)).max() < -0.9


def network():
    layers = [nn.Conv2d(1, 6, 3), nn.Conv2d(6, 6, 3, bias=False), nn.BatchNorm2d(6, eps=1e-12), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 3))


def test_models_that_differ_only_in_scale_learn_alike():
    model, images, labels = network(), torch.rand(32, 1, 6, 6), torch.arange(32) % 3
    rescaled, before = copy.deepcopy(model), model(images)
    rescaled[1].weight.data *= torch.tensor([30.0, 50, 100, 200, 80, 60]).view(-1, 1, 1, 1)
    for own in (model, rescaled):
        optimizer = Optimizer(own, own[-1], make_recipe("traso", weight_decay=0), torch.float32)
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(own(images), labels).backward()
            optimizer.step(torch.tensor(0.02))
    assert (model(images) - rescaled(images)).norm() < 0.01 * (model(images) - before).norm()


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon"])
def test_frozen_and_unused_weights_stay_and_a_layer_of_zeros_moves(name):
    model = nn.ModuleList([nn.Linear(4, 4) for _ in range(5)])
    model[1].requires_grad_(False)
    model[3].weight.data.zero_()
    before = copy.deepcopy(model)
    optimizer = Optimizer(model, model[4], make_recipe("traso", optimizer=name), torch.float32)
    model[4](model[3](model[1](model[0](torch.rand(8, 4))))).sum().backward()
    optimizer.step(torch.tensor(0.01))
    moved = [not torch.equal(own.weight, old.weight) for own, old in zip(model, before, strict=True)]
    # Nothing reaches the first layer through the zeros.
    assert moved[1:] == [False, False, True, True]


def test_adamws_rate_follows_the_scale_of_the_weights():
    model = nn.Linear(50, 50)
    rates = []
    for size in (0.01, 0.1):
        nn.init.constant_(model.weight, size)
        rates.append(make_recipe("traso", optimizer="adamw", model=model).lr)
    assert rates == pytest.approx([3e-4, 3e-3])


def test_sgd_keeps_each_methods_rate_and_a_tenth_to_fine_tune():
    rates = [make_recipe("traso", optimizer="sgd", fine_tuning=tuning).lr for tuning in (False, True)]
    assert rates == pytest.approx([0.2, 0.02])
    assert make_recipe("pgd-at", "paper", fine_tuning=True).optimizer == "sgd"
    assert make_recipe("pgd-at", fine_tuning=True).optimizer == "muon"
