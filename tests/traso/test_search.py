import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.models import Linear
from traso.data.images import Images
from traso.runtime import Runtime
from traso.runtime.team import Team
from traso.runtime.training import TrainingRuntime
from traso.search.efficiency import Efficiency
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.rules import ENGINES, PAPER, SINGLE, TRAINING, SearchSize
from traso.search.strategy import Strategy
from traso.threats import L2, STANDARD, Linf


def bowl(strategy):
    return -((strategy.eps * 255 - 11) ** 2) - (strategy.step_size * 255 - 1.5) ** 2 - (strategy.steps - 7) ** 2 / 4


class Surface:
    """A fitness whose values are known."""

    budget, lr, team = STANDARD, 0.1, Team()

    def __init__(self, height=bowl, rules=PAPER, noise=0.0, seed=0):
        self.seed = seed
        self.height, self.rules, self.noise, self.asked = height, rules, lambda strategy: noise, []

    def __call__(self, strategy):
        self.asked.append(strategy)
        return self.height(strategy)


def test_the_space_is_the_papers():
    low, high = PAPER.space(STANDARD)
    assert (low * [255, 255, 1]).tolist() == pytest.approx([2, 1, 4])
    assert (high * [255, 255, 1]).tolist() == pytest.approx([16, 4, 20])
    assert Strategy.standard(STANDARD) == Strategy(8 / 255, 2 / 255, 10)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_search_finds_a_known_optimum_and_records_every_generation(engine, capsys):
    surface = Surface(rules=replace(PAPER, engine=engine))
    search, asked = optimize_strategy(surface, SearchSize()), surface.asked
    assert (search.best.eps * 255, search.best.step_size * 255) == pytest.approx((11, 1.5), abs=0.1)
    assert search.best.steps == 7
    assert search.population.shape == (21, 30, 3)
    assert search.evaluations == len(asked) == len(set(asked)) <= 630
    assert np.allclose(search.fitness, [[bowl(Strategy.of(genes)) for genes in each] for each in search.population])
    assert (np.diff(search.fitness, axis=0) >= 0).all()
    low, high = PAPER.space(STANDARD)
    assert ((search.population >= low) & (search.population <= high)).all()
    assert (search.population[..., 2] % 1 == 0).all()
    # A Latin hypercube has one member in each thirtieth of a range.
    assert sorted(((search.population[0, :, 0] - low[0]) / (high[0] - low[0]) * 30).astype(int)) == list(range(30))
    assert not capsys.readouterr().out


@pytest.mark.parametrize("population", [2, 3, 7])
@pytest.mark.parametrize("engine", ENGINES)
def test_the_seed_decides_the_search(population, engine):
    surfaces = [Surface(rules=replace(PAPER, engine=engine), seed=seed) for seed in (1, 1, 2)]
    runs = [optimize_strategy(surface, SearchSize(population, 3)).population for surface in surfaces]
    assert np.array_equal(runs[0], runs[1])
    assert not np.array_equal(runs[0], runs[2])


def test_fitness_has_the_value_of_its_formula():
    rules = PAPER
    linear, budget, lr = Linear(classes=2), Linf(0.02), 0.1
    pixels, labels = linear.images.flatten(1), linear.labels
    weight, bias = (p.detach().clone().requires_grad_() for p in linear.model.parameters())

    def loss(weight, bias, eps):
        worst = (weight[1 - labels] - weight[labels]).detach().sign()
        return F.cross_entropy(F.linear(pixels + eps * worst, weight, bias), labels)

    gradients = torch.autograd.grad(loss(weight, bias, 0.03), (weight, bias))
    stepped = weight.detach() - lr * gradients[0], bias.detach() - lr * gradients[1]
    probe = Images.of(linear.images, labels)
    runtime = Runtime(linear.model, probe)
    fitness = Fitness(runtime, TrainingRuntime(runtime).trainable(), probe, budget, lr, rules)
    expected = -rules.weights[0] * loss(*stepped, budget.eps) - rules.weights[1] * loss(*stepped, 0)
    assert fitness(Strategy(0.03, 0.01, 8)) == pytest.approx(float(expected), rel=1e-4)


def test_scoring_changes_neither_the_model_nor_later_scores(digits_model, digits_test):
    probe = digits_test[:40]
    runtime = Runtime(digits_model, probe)
    model = TrainingRuntime(runtime).trainable()
    before, fitness = copy.deepcopy(model.state_dict()), Fitness(runtime, model, probe, Linf(0.1), 0.1)
    first, other, again = (fitness(Strategy(eps, 0.02, 4)) for eps in (0.1, 0.05, 0.1))
    assert first == again != other
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_the_space_scales_with_the_budget_and_stays_within_the_pixels_range():
    assert np.allclose(PAPER.space(L2(2.0)), [[0.5, 0.25, 4], [4, 1, 20]])
    assert PAPER.space(Linf(0.6))[1][0] == 1


def test_the_search_stops_once_its_gain_is_under_the_noise():
    search = optimize_strategy(Surface(rules=SINGLE, noise=0.05), SearchSize())
    best = search.fitness[:, 0]
    assert len(best) < 12
    assert best[-1] - best[-4] <= 0.05 < (best[3:-1] - best[:-4]).min()
    assert search.best_fitness > -0.2


@pytest.mark.parametrize(("noise", "steps"), [(0.001, 12), (0.045, 8), (1, 4)])
def test_a_tie_goes_to_the_fewest_steps(noise, steps):
    surface = Surface(lambda s: -abs(s.steps - 12) / 100 - (s.eps * 255 - 9) ** 2 / 1000, SINGLE, noise)
    search = optimize_strategy(surface, SearchSize())
    assert (search.best.steps, search.best.reaches_eps) == (steps, True)


def test_a_tie_never_goes_to_steps_that_fall_short_of_their_eps():
    search = optimize_strategy(Surface(lambda s: s.eps - s.step_size, SINGLE, noise=1), SearchSize())
    assert search.best.steps * search.best.step_size >= search.best.eps - 1e-6


def test_a_search_starts_from_the_best_of_the_last():
    earlier, surface = optimize_strategy(Surface(), SearchSize(10, 10)), Surface()
    search = optimize_strategy(surface, SearchSize(10, 0), [earlier.best], epoch=1)
    assert search.best == earlier.best
    assert np.ptp(search.population[0, :, 0]) > 5 / 255


def test_a_longer_attack_goes_on_from_a_shorter_one(digits_model, digits_test):
    probe = digits_test[:40]
    runtime = Runtime(digits_model, probe)
    fresh, shared = (Fitness(runtime, TrainingRuntime(runtime).trainable(), probe, Linf(0.1), 0.1) for _ in range(2))
    expected = fresh(Strategy(0.1, 0.02, 7))
    shared(Strategy(0.1, 0.02, 4))
    runtime.model.passes.clear()
    assert shared(Strategy(0.1, 0.02, 7)) == expected
    assert runtime.model.passes["backward"] == (3 + 10) * 40


def test_both_engines_reach_the_same_optimum_of_a_real_fitness(digits_model, digits_test):
    probe = digits_test[:32]
    runtime = Runtime(digits_model, probe)
    pymoo, geatpy = (
        optimize_strategy(
            Fitness(runtime, TrainingRuntime(runtime).trainable(), probe, Linf(0.1), 0.02, rules), SearchSize(12, 8)
        )
        for rules in (replace(SINGLE, engine=engine) for engine in ENGINES)
    )
    assert abs(pymoo.best_fitness - geatpy.best_fitness) < 0.05 * np.ptp(pymoo.fitness[0])


def efficiency(model, probe, budget, **rules):
    runtime = Runtime(model, probe)
    return Efficiency(runtime, TrainingRuntime(runtime).trainable(), probe, budget, 0.1, replace(TRAINING, **rules))


def test_efficiency_has_the_value_of_its_formula():
    linear, budget = Linear(classes=2), Linf(0.02)
    pixels, labels = linear.images.flatten(1), linear.labels
    weight, bias = (p.detach().clone().requires_grad_() for p in linear.model.parameters())

    def loss_and_gradient(eps):
        worst = (weight[1 - labels] - weight[labels]).detach().sign()
        loss = F.cross_entropy(F.linear(pixels + eps * worst, weight, bias), labels)
        return loss.item(), torch.autograd.grad(loss, weight)[0].flatten()

    (clean, _), (own, gradient), (aim, target) = map(loss_and_gradient, (0, 0.03, 1.1 * budget.eps))
    alignment = F.cosine_similarity(gradient, target, 0)
    expected = math.log(alignment**0.4 * (aim - clean) / (own - clean) / math.sqrt(3 + 2))
    fitness = efficiency(linear.model, Images.of(linear.images, labels), budget)
    assert fitness(Strategy(0.03, 0.02, 3)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_one_step_is_chosen_where_it_is_exact(engine):
    linear = Linear(classes=2)
    fitness = efficiency(
        linear.model, Images.of(linear.images, linear.labels), Linf(0.02), engine=engine, step_size=(0.25, 3)
    )
    search = optimize_strategy(fitness, SearchSize(12, 8))
    assert (search.best.steps, search.population.shape) == (1, (9, 12, 4))
    assert search.fitness[-1].mean() > search.fitness[0].mean() + 0.2


def test_more_steps_are_worth_more_where_one_is_misled(digits_model, digits_test):
    def gain(eps):
        fitness = efficiency(digits_model, digits_test[:64], Linf(eps))
        return fitness(Strategy(1.1, 0.7, 3).times(eps)) - fitness(Strategy(1.1, 2.2, 1).times(eps))

    assert gain(0.001) < 0 < gain(0.3)


def test_efficiency_changes_neither_the_model_nor_later_scores(digits_model, digits_test):
    fitness = efficiency(digits_model, digits_test[:40], Linf(0.1))
    before = copy.deepcopy(fitness._model.state_dict())
    first, other, again = (fitness(Strategy(eps, 0.05, 2, noise_size=0.1)) for eps in (0.1, 0.05, 0.1))
    assert first == again != other
    assert fitness._model.training
    assert all(torch.equal(value, before[key]) for key, value in fitness._model.state_dict().items())
