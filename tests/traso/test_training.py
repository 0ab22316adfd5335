import copy

import pytest
import torch
from torch import nn

import traso
from traso import InputError
from traso.callbacks import no_progress
from traso.runtime import Runtime
from traso.runtime.training import TrainingRuntime
from traso.search.rules import PAPER
from traso.search.strategy import Strategy
from traso.threats import Linf
from traso.training.checkpoints import Checkpoints
from traso.training.collapse import collapses
from traso.training.fresh import fresh_model
from traso.training.learner import Learner
from traso.training.methods import METHODS, make_recipe
from traso.training.pace import Pace
from traso.training.rift import start_training
from traso.training.searching import Searcher, plan_searches, search_passes
from traso.training.validation import training_images

TINY_SEARCH = {"population": 3, "generations": 1, "probe_size": 16}


def train(digits, method, seed=0, images=None, **settings):
    model, _ = fresh_model("small-cnn", digits, None, seed)
    recipe = make_recipe(
        method, budget=Linf(0.1), **{"batch_size": 32, "lr": 0.05, "augment": False, "epochs": 3} | settings
    )
    own, validation = training_images(model, digits)
    training = start_training(model, own.sample(images, 0), validation, recipe, seed=seed)
    before = copy.deepcopy(model.state_dict())
    list(training)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    model.load_state_dict(training.checkpoints["final"].weights)
    return model, training


@pytest.fixture(scope="module")
def plain_accuracy(digits_model, digits_test):
    return traso.evaluate(digits_model, digits_test[:80].read(), digits_test.labels[:80], eps=0.1).robust_accuracy.value


@pytest.mark.parametrize(
    ("method", "settings"),
    [(method, {}) for method in METHODS if method != "standard"]
    + [("traso", {"loss": "trades", "awp": 0.005, "weight_averaging": True, "label_smoothing": 0.1})],
)
def test_adversarial_training_hardens(method, settings, digits, digits_test, plain_accuracy):
    # Fewer steps than the methods' ten, for speed.
    short = {} if method in ("traso", "dajat") else {"strategy": Strategy(0.1, 0.05, 3)}
    model = train(digits, method, epochs=10, **short, **settings)[0]
    hardened = traso.evaluate(model, digits_test[:80].read(), digits_test.labels[:80], eps=0.1)
    assert hardened.clean_accuracy.value > 0.9
    assert hardened.robust_accuracy.value > plain_accuracy + 0.1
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
    assert [figures["strategy/steps"] for figures in training.history] == [
        s.best.steps for s in training.searches for _ in "12"
    ]
    assert training.history[-1]["strategy/eps"] == training.searches[-1].best.eps


@pytest.mark.parametrize(("early_stop", "epochs"), [(True, 1), (False, 3)])
def test_early_stopping(digits, early_stop, epochs):
    training = train(digits, "traso", tolerance=1e9, early_stop=early_stop, search_every=1, **TINY_SEARCH)[1]
    assert (training.checkpoints["early"].epoch, training.checkpoints["final"].epoch) == (1, epochs)


def test_a_given_strategy_replaces_the_first_search(digits):
    training = train(digits, "traso", epochs=2, strategy=Strategy(0.07, 0.02, 4), search_every=1, **TINY_SEARCH)[1]
    assert (training.history[0]["strategy/eps"], [search.epoch for search in training.searches]) == (0.07, [1])


def test_a_short_run_from_a_given_strategy_still_searches(digits):
    (search,) = train(digits, "traso", epochs=2, strategy=Strategy(0.07, 0.02, 4))[1].searches
    assert 1 <= search.epoch < 2
    assert len(search.fitness) >= 3


@pytest.mark.parametrize(("done", "accuracy", "steps", "eps"), [(0.2, 0.5, 2, 0.11), (0.5, 0.94, 6, 0.12)])
def test_a_search_ranges_wider_after_the_warm_up_and_on_an_accurate_model(
    done, accuracy, steps, eps, digits_model, digits_test
):
    runtime, pace = Runtime(digits_model, digits_test), Pace(100)
    settings = {"strategy": Strategy(0.1, 0.05, 3), "population": 24, "generations": 0, "probe_size": 4}
    searcher = Searcher(runtime, digits_test, make_recipe("traso", budget=Linf(0.1), **settings), 0, no_progress)
    pace.done = done
    searcher.search(TrainingRuntime(runtime).trainable(), pace, 1, 1, accuracy)
    assert searcher.searches[0].population[0].max(0)[[0, 2]] == pytest.approx([eps, steps])


def test_the_papers_searches_come_at_its_interval_and_have_its_genes(digits):
    training = train(
        digits, "traso", preset="paper", epochs=10, tolerance=0, images=64, **TINY_SEARCH | {"generations": 0}
    )[1]
    assert [search.epoch for search in training.searches] == [*range(0, 10, 2)]
    assert {search.population.shape for search in training.searches} == {(1, 3, 3)}


def test_a_loss_that_is_not_finite_leaves_no_model(digits):
    with pytest.raises(InputError, match="not finite"):
        train(digits, "standard", lr=1e20)


def test_the_paper_preset_and_the_schedules():
    paper = make_recipe("traso", "paper")
    assert (paper.epochs, paper.population, paper.generations, paper.probe_size) == (200, 30, 20, 200)
    assert (paper.optimizer, paper.augmentation, paper.undo_collapse, paper.clean_phase) == ("sgd", "shift", False, 0)
    assert (paper.rules, paper.early_stop, paper.loss.name, paper.label_smoothing) == (PAPER, True, "ce", 0)
    assert (paper.weight_averaging, paper.awp, paper.warm_up, paper.lr, paper.weight_decay) == (False, 0, 0, 0.1, 5e-4)
    assert [paper.rate(epoch / 200) for epoch in (49, 50, 100, 199)] == pytest.approx([0.1, 0.01, 0.001, 0.0001])
    assert [make_recipe("pgd-at", "paper").rate(epoch / 200) for epoch in (99, 100, 150)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize("passes", [1e5, 1e6, 1e7, 1e9])
def test_default_searches_are_planned_at_about_a_twentieth_of_the_run(passes):
    count, size = plan_searches(passes)
    assert 0 < count * search_passes(size) <= passes / 18
    assert size.generations >= 2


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


def test_the_linear_schedule_reaches_the_budget(digits):
    training = train(digits, "pgd-at-linear", epochs=4)[1]
    assert [figures["strategy/eps"] for figures in training.history] == pytest.approx([0.025, 0.05, 0.075, 0.1])
    assert {kept.epoch for kept in training.checkpoints.values()} == {4}


def test_an_attack_grows_after_the_clean_phase():
    recipe = make_recipe("pgd-at", clean_phase=0.1, warm_up=0.5)
    shares = [recipe.attack_share(done, 0) for done in (0, 0.099, 0.1, 0.29, 0.49, 0.5, 1)]
    assert shares == [0, 0, 1 / 16, 0.5, 1, 1, 1]


def test_no_checkpoint_is_from_before_the_attack_had_its_full_size(digits, monkeypatch):
    scores = ({"val/clean_accuracy": share, "val/robust_accuracy": share} for share in (0.9, 0.8, 0.7, 0.6))
    monkeypatch.setattr("traso.training.loop.validate", lambda *_: next(scores))
    kept = train(digits, "pgd-at", epochs=4, warm_up=0.6)[1].checkpoints
    assert {name: own.epoch for name, own in kept.items()} == {"sum": 3, "adv": 3, "final": 4, "early": 4}


@pytest.mark.parametrize(
    ("robust", "expected"), [([0.3, 0.4, 0.01, 0.0, 0.3, 0.1], [3, 6]), ([0.1, 0.02, 0.3, 0.2], []), ([], [])]
)
def test_a_collapse_is_a_steep_fall(robust, expected):
    history = [{"epoch": epoch, "val/robust_accuracy": share} for epoch, share in enumerate(robust, 1)]
    assert collapses(history, images=100) == expected


@pytest.mark.parametrize("method", ["traso", "n-fgsm"])
def test_a_collapse_is_undone_within_its_epoch_and_answered_with_more_steps(method, digits, monkeypatch, caplog):
    step, steps = Learner.step, {}

    def spoiling(learner, pace, images, labels, strategy, strength):
        steps[pace.step] = strategy.steps
        loss = step(learner, pace, images, labels, strategy, strength)
        if pace.step == pace.steps - 3:
            for model in {learner.model, learner.result}:
                model.model.network[-1].weight.data.mul_(-5)
        return loss

    monkeypatch.setattr(Learner, "step", spoiling)
    monkeypatch.setattr("traso.training.collapse._SHARE_OF_WORK", 2)
    left, undone = (train(digits, method, epochs=4, undo_collapse=on)[1] for on in (False, True))
    assert undone.history[-1]["val/robust_accuracy"] > 0.6 > 0.2 > left.history[-1]["val/robust_accuracy"]
    assert steps[max(steps)] >= 2 * steps[max(steps) - 2]
    assert (caplog.text.count("goes back"), caplog.text.count("collapsed in epoch 4")) == (1, 1)
