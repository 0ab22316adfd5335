import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from traso import InputError
from traso.budget import Budget
from traso.search.strategy import Strategy
from traso.seeds import generator
from traso.training.augment import augment
from traso.training.checkpoints import Checkpoints
from traso.training.fresh import fresh_model
from traso.training.loop import Training
from traso.training.methods import METHODS, make_recipe
from traso.training.validation import training_images

TINY_SEARCH = {"population": 3, "generations": 1, "probe_size": 16}


def train(digits, method, seed=0, **settings):
    model, _ = fresh_model("small-cnn", digits, None, seed)
    recipe = make_recipe(
        method, budget=Budget(0.1), **{"batch_size": 32, "lr": 0.05, "augment": False, "epochs": 3} | settings
    )
    training = Training(model, *training_images(model, digits), recipe, seed=seed)
    before = copy.deepcopy(model.state_dict())
    list(training)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    model.load_state_dict(training.checkpoints["final"].weights)
    return model, training


@pytest.mark.parametrize(
    ("method", "settings"),
    [(method, {}) for method in METHODS if method != "standard"]
    + [("traso", {"loss": "trades", "awp": 0.005, "weight_averaging": True, "label_smoothing": 0.1})],
)
def test_adversarial_training_hardens(method, settings, digits, digits_model, digits_test):
    plain, hardened = (
        traso.evaluate(model, digits_test.read(), digits_test.labels, eps=0.1)
        for model in (digits_model, train(digits, method, epochs=14, **settings)[0])
    )
    assert hardened.clean_accuracy.value > 0.9
    assert hardened.robust_accuracy.value > plain.robust_accuracy.value + 0.1
    assert hardened.reliable


def test_the_seed_decides_the_weights(digits):
    runs = [
        train(digits, "traso", seed, epochs=2, augment=True, **TINY_SEARCH)[0].network[0].weight for seed in (1, 1, 2)
    ]
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_each_search_decides_the_epochs_until_the_next(digits):
    training = train(digits, "traso", epochs=4, search_every=2, tolerance=0, **TINY_SEARCH)[1]
    assert [search.epoch for search in training.searches] == [0, 2]
    assert [figures["strategy/eps"] for figures in training.history] == [
        s.best.eps for s in training.searches for _ in "12"
    ]


@pytest.mark.parametrize(("early_stop", "epochs"), [(True, 1), (False, 3)])
def test_early_stopping(digits, early_stop, epochs):
    training = train(digits, "traso", tolerance=1e9, early_stop=early_stop, **TINY_SEARCH)[1]
    assert (training.checkpoints["early"].epoch, training.checkpoints["final"].epoch) == (1, epochs)


def test_a_given_strategy_replaces_the_first_search(digits):
    training = train(digits, "traso", epochs=2, strategy=Strategy(0.07, 0.02, 4), **TINY_SEARCH)[1]
    assert (training.history[0]["strategy/eps"], [search.epoch for search in training.searches]) == (0.07, [1])


def test_a_loss_that_is_not_finite_leaves_no_model(digits):
    with pytest.raises(InputError, match="not finite"):
        train(digits, "standard", lr=1e20)


def test_the_paper_preset_and_the_schedules():
    paper = make_recipe("traso", "paper")
    assert list(paper.search_epochs) == [0, 30, 60, 90, 120, 150, 180]
    assert [paper.rate(epoch / 200) for epoch in (49, 50, 100, 199)] == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    assert [make_recipe("pgd-at", "paper").rate(epoch / 200) for epoch in (99, 100, 150)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize("epochs", [3, 10, 30, 200])
def test_default_searches_take_a_tenth_of_a_run_at_most(epochs):
    recipe = make_recipe("traso", epochs=epochs)
    assert recipe.search_size(49_000).passes * len(recipe.search_epochs) <= 0.1 * epochs * 49_000 * 13


@pytest.mark.parametrize(("balanced", "expected"), [(False, (2, 3)), (True, (1, 1))])
def test_checkpoints_are_chosen_by_their_own_figures(balanced, expected):
    checkpoints = Checkpoints(balanced=balanced)
    for epoch, (clean, robust) in enumerate([(0.5, 0.3), (0.6, 0.5), (0.8, 0.4), (0.85, 0.3)], 1):
        scores = {"val/clean_accuracy": clean, "val/robust_accuracy": robust}
        checkpoints.offer(
            epoch,
            scores | {f"val/balanced_{kind}_accuracy": 1 / epoch for kind in ("clean", "robust")},
            nn.Linear(1, 1),
        )
    assert (checkpoints["adv"].epoch, checkpoints["sum"].epoch, checkpoints["final"].epoch) == (*expected, 4)


def test_validation_images_come_from_the_training_split_alone(digits, digits_model, digits_test):
    training, validation = training_images(digits_model, digits)
    assert len(training) + len(validation) == len(digits.splits["train"])
    assert not torch.isin(validation.keys, torch.cat([training.keys, digits_test.keys])).any()


@pytest.mark.parametrize("flips", [False, True])
def test_augmentation_shifts_and_flips_whole_images(flips):
    image = torch.rand(1, 2, 8, 11, generator=generator(0))
    crops = [F.pad(image, (1,) * 4)[..., top : top + 8, left : left + 11] for top in range(3) for left in range(3)]
    possible = torch.cat(crops + [crop.flip(3) for crop in crops] * flips)
    assert torch.equal(
        augment(image.expand(300, -1, -1, -1), generator(0), flips=flips).unique(dim=0), possible.unique(dim=0)
    )


def test_the_linear_schedule_reaches_the_budget(digits):
    history = train(digits, "pgd-at-linear", epochs=4)[1].history
    assert [figures["strategy/eps"] for figures in history] == pytest.approx([0.025, 0.05, 0.075, 0.1])
