import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.models import Linear
from traso.budget import Budget
from traso.data.images import Images
from traso.runtime import Runtime
from traso.search.fitness import Fitness
from traso.search.optimize import SearchSize, optimize_strategy
from traso.search.strategy import Strategy, search_space


def bowl(strategy):
    return -((strategy.eps * 255 - 11) ** 2) - (strategy.step_size * 255 - 1.5) ** 2 - (strategy.steps - 7) ** 2 / 4


def test_the_space_is_the_papers():
    low, high = search_space(Budget())
    assert (low * [255, 255, 1]).tolist() == pytest.approx([2, 1, 4])
    assert (high * [255, 255, 1]).tolist() == pytest.approx([16, 4, 20])
    assert Strategy.standard(Budget()) == Strategy(8 / 255, 2 / 255, 10)


def test_the_search_finds_a_known_optimum_and_records_every_generation(capsys):
    asked = []
    search = optimize_strategy(lambda s: asked.append(s) or bowl(s), Budget(), SearchSize(), lr=0.1)
    assert (search.best.eps * 255, search.best.step_size * 255) == pytest.approx((11, 1.5), abs=0.1)
    assert search.best.steps == 7
    assert search.population.shape == (21, 30, 3)
    assert search.evaluations == len(asked) == len(set(asked)) <= 630
    assert np.allclose(search.fitness, [[bowl(Strategy.of(genes)) for genes in each] for each in search.population])
    assert (np.diff(search.fitness, axis=0) >= 0).all()
    low, high = search_space(Budget())
    assert ((search.population >= low) & (search.population <= high)).all()
    assert (search.population[..., 2] % 1 == 0).all()
    # A Latin hypercube has one member in each thirtieth of a range.
    assert sorted(((search.population[0, :, 0] - low[0]) / (high[0] - low[0]) * 30).astype(int)) == list(range(30))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("population", [2, 3, 7])
def test_the_seed_decides_the_search(population):
    runs = [optimize_strategy(bowl, Budget(), SearchSize(population, 3), lr=0.1, seed=s).population for s in (1, 1, 2)]
    assert np.array_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0], runs[2])


def test_fitness_has_the_value_of_its_formula():
    linear, budget, lr = Linear(classes=2), Budget(0.02), 0.1
    pixels, labels = linear.images.flatten(1), linear.labels
    weight, bias = (p.detach().clone().requires_grad_() for p in linear.model.parameters())

    def loss(weight, bias, eps):
        worst = (weight[1 - labels] - weight[labels]).detach().sign()
        return F.cross_entropy(F.linear(pixels + eps * worst, weight, bias), labels)

    gradients = torch.autograd.grad(loss(weight, bias, 0.03), (weight, bias))
    stepped = weight.detach() - lr * gradients[0], bias.detach() - lr * gradients[1]
    probe = Images.of(linear.images, labels)
    runtime = Runtime(linear.model, probe)
    fitness = Fitness(runtime, runtime.trainable(), probe, budget, lr)
    expected = -2 * loss(*stepped, budget.eps) - 2 * loss(*stepped, 0)
    assert fitness(Strategy(0.03, 0.01, 8)) == pytest.approx(float(expected), rel=1e-4)


def test_scoring_changes_neither_the_model_nor_later_scores(digits_model, digits_test):
    probe = digits_test[:40]
    runtime = Runtime(digits_model, probe)
    before, fitness = runtime.logits(probe.read()), Fitness(runtime, runtime.trainable(), probe, Budget(0.1), 0.1)
    first, other, again = (fitness(Strategy(eps, 0.02, 4)) for eps in (0.1, 0.05, 0.1))
    assert first == again != other
    assert torch.equal(runtime.logits(probe.read()), before)
