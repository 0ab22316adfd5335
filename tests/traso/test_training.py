import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from traso import InputError
from traso.search.rules import PAPER, SearchSize
from traso.search.strategy import Strategy
from traso.seeds import generator
from traso.threats import Linf
from traso.training.batches import augment
from traso.training.checkpoints import Checkpoints
from traso.training.fresh import fresh_model
from traso.training.methods import METHODS, make_recipe
from traso.training.rift import start_training
from traso.training.validation import collapses, training_images

TINY_SEARCH = {"population": 3, "generations": 1, "probe_size": 16}


def train(digits, method, seed=0, **settings):
    model, _ = fresh_model("small-cnn", digits, None, seed)
    recipe = make_recipe(
        method, budget=Linf(0.1), **{"batch_size": 32, "lr": 0.05, "augment": False, "epochs": 3} | settings
    )
    training = start_training(model, *training_images(model, digits), recipe, seed=seed)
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
    training = train(digits, "traso", tolerance=1e9, early_stop=early_stop, search_every=1, **TINY_SEARCH)[1]
    assert (training.checkpoints["early"].epoch, training.checkpoints["final"].epoch) == (1, epochs)


def test_a_given_strategy_replaces_the_first_search(digits):
    training = train(digits, "traso", epochs=2, strategy=Strategy(0.07, 0.02, 4), search_every=1, **TINY_SEARCH)[1]
    assert (training.history[0]["strategy/eps"], [search.epoch for search in training.searches]) == (0.07, [1])


def test_a_short_run_from_a_given_strategy_still_searches():
    assert list(make_recipe("traso", epochs=5, strategy=Strategy(0.01, 0.01, 4)).search_plan(800)[0]) == [2]


def test_a_loss_that_is_not_finite_leaves_no_model(digits):
    with pytest.raises(InputError, match="not finite"):
        train(digits, "standard", lr=1e20)


def test_the_paper_preset_and_the_schedules():
    paper = make_recipe("traso", "paper")
    assert paper.search_plan(49_000) == (range(0, 200, 30), SearchSize(30, 20, 200))
    assert (paper.rules, paper.early_stop, paper.loss.name, paper.label_smoothing) == (PAPER, True, "ce", 0)
    assert (paper.weight_averaging, paper.awp, paper.warm_up, paper.lr, paper.weight_decay) == (False, 0, 0, 0.1, 5e-4)
    assert [paper.rate(epoch / 200) for epoch in (49, 50, 100, 199)] == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    assert [make_recipe("pgd-at", "paper").rate(epoch / 200) for epoch in (99, 100, 150)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize("images", [2500, 49_000, 1_000_000])
@pytest.mark.parametrize("epochs", [1, 3, 10, 30, 200])
def test_default_searches_are_planned_within_a_tenth_of_the_run(epochs, images):
    recipe = make_recipe("traso", epochs=epochs)
    when, size = recipe.search_plan(images)
    assert 0 < size.passes(recipe.rules) * len(when) <= 0.1 * epochs * images * 4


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


@pytest.mark.parametrize(
    ("robust", "expected"), [([0.3, 0.4, 0.01, 0.0, 0.3, 0.1], [3, 6]), ([0.1, 0.02, 0.3, 0.2], []), ([], [])]
)
def test_a_collapse_is_a_steep_fall(robust, expected):
    assert collapses([{"epoch": epoch, "val/robust_accuracy": r} for epoch, r in enumerate(robust, 1)]) == expected


def test_a_collapse_is_reported_and_answered_with_more_steps(digits, monkeypatch, caplog):
    robust = iter([0.6, 0.0, 0.5])
    monkeypatch.setattr(
        "traso.training.loop.validate", lambda *_: {"val/clean_accuracy": 0.9, "val/robust_accuracy": next(robust)}
    )
    training = train(digits, "traso", search_every=10, **TINY_SEARCH)[1]
    assert [search.epoch for search in training.searches] == [0, 2]
    assert training.history[2]["strategy/steps"] >= 2 * training.history[1]["strategy/steps"]
    assert (training.checkpoints["sum"].epoch, "collapsed in epoch 2" in caplog.text) == (1, True)
