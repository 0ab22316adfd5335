"""Runs that are sized to a time, on a clock that counts their work."""

import copy
import logging

import pytest
import torch

from traso.runtime import RuntimeOptions
from traso.threats import Linf
from traso.training.fresh import fresh_model
from traso.training.learner import Learner
from traso.training.loop import Training
from traso.training.methods import make_recipe
from traso.training.validation import training_images


def timed(digits, seconds, *, set_up=0.0, slowing=0.0, options=None, **settings):
    """A thousand passes take a second, or more as the machine slows down."""
    model, _ = fresh_model("small-cnn", digits, None, 0)
    recipe = make_recipe("traso", budget=Linf(0.1), time=seconds, augment=False, **{"batch_size": 32} | settings)
    before = {"passes": 0}

    def clock():
        work = (training.pace.passes - before["passes"]) / 1000
        return set_up + work + slowing * work**2

    training = Training(model, *training_images(model, digits), recipe, options, clock=clock)
    return training, before


@pytest.mark.parametrize(("seconds", "how"), [(2, {}), (20, {}), (20, {"set_up": 8}), (30, {"slowing": 0.1})])
def test_a_run_ends_in_time_with_its_schedules_complete(digits, seconds, how, monkeypatch):
    step, seen = Learner.step, []
    monkeypatch.setattr(Learner, "step", lambda own, pace, *rest: seen.append(pace.done) or step(own, pace, *rest))
    training, _ = timed(digits, seconds, warm_up=0.5, **how)
    list(training)
    assert 0.85 * seconds < training.clock() < 1.02 * seconds + 0.2
    assert (seen == sorted(seen), seen[0], seen[-1] > 0.85) == (True, 0, True)
    assert training.checkpoints.at_full_size
    assert training.checkpoints["final"].epoch == len(training.history)


def test_a_resumed_run_has_only_the_time_that_was_left(digits):
    whole, first = timed(digits, 20)[0], timed(digits, 20)[0]
    list(whole)
    epochs = iter(first)
    next(epochs), next(epochs)
    resumed, before = timed(digits, 20)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    before["passes"] = first.pace.passes
    list(resumed)
    assert first.clock() + resumed.clock() == pytest.approx(whole.clock(), abs=0.5)
    assert resumed.pace.step == pytest.approx(whole.pace.step, rel=0.15)
    assert resumed.history[:2] == first.history


def test_a_timed_run_of_one_batch_an_epoch_has_its_epochs(digits):
    training, _ = timed(digits, 600, batch_size=800, epochs=4, most_epochs=4)
    assert [figures["epoch"] for figures in training] == [1, 2, 3, 4]


def test_a_time_that_is_too_short_still_ends_on_the_full_attack(digits):
    training, _ = timed(digits, 1, set_up=5)
    assert [figures["strategy/eps"] >= 0.1 for figures in training] == [True]
    assert training.pace.step <= 10


def test_a_timed_run_keeps_the_model_that_it_compiles(digits, monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda model, **_: lambda images: model(images))
    caplog.set_level(logging.INFO, "traso")
    list(timed(digits, 3, options=RuntimeOptions("cpu", "bfloat16", compile=True))[0])
    assert ("Compiling the model" in caplog.text, "did not give" in caplog.text) == (True, False)
