"""The ensemble's parts: who gets an effort, what each effort reaches, and when the figure is in doubt."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from tests.models import Linear, Wrapped, task_for
from traso.attacks import closing
from traso.attacks.efforts import Queries, Restarts, Steps
from traso.attacks.entrants import Entrants
from traso.attacks.losses import margin
from traso.attacks.pgd_loop import AttackResult
from traso.attacks.trial import choose_surrogates
from traso.runtime.surrogate import Surrogate
from traso.threats import THREATS, Linf

COUNT = 100
# Class 1 leads by the first pixel less 0.9, and every image starts at a margin of -0.5.
FIRST_PIXEL = Wrapped(nn.Identity(), after=lambda x: F.pad(x[:, 0, 0, :1] - 0.9, (1, 0)))


def entrants_at(gaps):
    images, labels = torch.full((len(gaps), 1, 1, 2), 0.4), torch.zeros(len(gaps), dtype=torch.long)
    task = task_for(FIRST_PIXEL, images, labels, Linf(0.6), stop_early=True)
    entrants = Entrants(task, FIRST_PIXEL(images), labels[:, None] + 1)
    entrants.spend(Gaining(lambda owners: 1 - gaps[owners]), entrants.within(1.0))
    return entrants


class Gaining:
    """An effort that closes a given share of each image's clean margin, and notes whom it served."""

    def __init__(self, gains, hopeful=False):
        self.gains, self.hopeful, self.served = gains, hopeful, []

    def __call__(self, task, best, targets, owners):
        self.served.append(owners.tolist())
        points = best + 0.5 * self.gains(owners).view(-1, 1, 1, 1)
        value = FIRST_PIXEL(points)[:, 1]
        return AttackResult(points, value, value > 1e-4, value + (1 if self.hopeful else -1))


def closed_with(monkeypatch, gaps, gains, hopeful=False):
    effort, entrants = Gaining(gains, hopeful), entrants_at(gaps)
    monkeypatch.setattr(Queries, "__call__", lambda self, *arguments: effort(*arguments))
    return closing.close(entrants, [], 0.0, has_gradients=True), entrants, effort.served


GAPS = (torch.arange(COUNT).flip(0) + 0.5) / COUNT


def test_an_effort_goes_to_the_nearest_and_as_far_beyond_as_its_gains_could_reach():
    entrants, effort = entrants_at(GAPS), Gaining(lambda owners: torch.full(owners.shape, 0.1))
    assert entrants.widen(effort, entrants.within(0.04)) == pytest.approx(0.1, abs=1e-4)
    assert effort.served[0] == [96, 97, 98, 99]
    assert sorted(row for wave in effort.served for row in wave) == list(range(85, 100))
    assert torch.equal(entrants.broken, GAPS < 0.1)


def test_queries_that_gain_nothing_reach_only_the_very_nearest(monkeypatch):
    at_last, entrants, served = closed_with(monkeypatch, GAPS, lambda owners: 0 * owners)
    assert (at_last, served, int(entrants.broken.sum())) == (0, [[96, 97, 98, 99], [99]], 0)


def test_queries_widen_for_as_long_as_they_break_images(monkeypatch):
    at_last, entrants, served = closed_with(monkeypatch, GAPS, lambda owners: 0.2 * (owners >= 80))
    assert [len(wave) for wave in served] == [4, 4, 8, 16, 32]
    assert (at_last, int(entrants.broken.sum())) == (0, 20)


def test_queries_that_promise_reach_everyone_and_a_last_round_that_breaks_is_counted(monkeypatch):
    at_last, entrants, _ = closed_with(monkeypatch, GAPS, lambda owners: 0.1 + 0 * owners, hopeful=True)
    assert (at_last, int(entrants.broken.sum())) == (10, 80)


def test_the_first_queries_widen_while_they_promise_although_they_break_nothing(monkeypatch):
    served = closed_with(monkeypatch, 0.5 + GAPS / 2, lambda owners: 0.001 + 0 * owners, hopeful=True)[2]
    assert [len(wave) for wave in served[:6]] == [4, 4, 8, 16, 32, 36]


def test_images_that_nothing_has_moved_get_queries_however_far_they_seem(monkeypatch):
    gaps = torch.cat([torch.ones(1), GAPS])
    _, entrants, served = closed_with(monkeypatch, gaps, lambda owners: 0 * owners)
    assert sum(0 in wave for wave in served) == 3
    assert entrants.stuck.tolist() == [0]


@pytest.mark.parametrize(("at_last", "reliable"), [(0, True), (1, False)])
def test_a_figure_is_in_doubt_if_the_last_round_broke_an_image(monkeypatch, at_last, reliable):
    monkeypatch.setattr("traso.attacks.ensemble.close", lambda *_, **__: at_last)
    linear = Linear()
    result = traso.evaluate(linear.model, linear.images, linear.labels, eps=linear.middle_budget("linf"))
    assert (result.reliable, "still_breaking" in result.findings) == (reliable, not reliable)


@pytest.mark.parametrize(("norm", "share"), [("linf", 0.97), ("l2", 0.9)])
def test_queries_come_near_a_linear_models_optimum(norm, share):
    linear = Linear(classes=2, shape=(1, 7, 11), count=6)
    eps, targets = 0.5 * float(linear.radius(norm).min()), 1 - linear.labels
    task = task_for(linear.model, linear.images, linear.labels, THREATS[norm](eps), stop_early=True)
    found = Queries(3000)(task, linear.images, targets, torch.arange(6))
    clean = margin(linear.logits, linear.labels, targets)
    assert torch.allclose(task.project_and_round(found.images), found.images, atol=1e-6)
    assert torch.allclose(margin(linear.model(found.images), linear.labels, targets), found.value, atol=1e-5)
    assert ((found.value - clean) / (-clean * eps / linear.radius(norm))).min() > share
    assert (found.outlook > found.value).all()


def far_slope_task(count):
    """Flat until the first pixel has moved by 0.95 of the budget, and broken at the end of it."""
    model = Wrapped(nn.Identity(), after=lambda x: F.pad(F.relu(x[:, 0, 0, :1] - 0.595) - 0.001, (1, 0)))
    images, labels = torch.full((count, 1, 1, 2), 0.5), torch.zeros(count, dtype=torch.long)
    return task_for(model, images, labels, Linf(0.1), generator=torch.Generator().manual_seed(0), stop_early=True)


def test_an_attack_from_outside_the_budget_finds_a_slope_that_one_from_inside_seldom_does():
    task = far_slope_task(400)
    inside, outside = (
        Steps(10, Surrogate(), start, 1.0)(task, task.images, task.labels + 1) for start in ("random", "outside")
    )
    assert inside.broken.float().mean() == pytest.approx(0.05 / 2, abs=0.03)
    assert outside.broken.float().mean() == pytest.approx((4 - 0.95) / 8, abs=0.07)
    assert (outside.images - task.images).abs().max() <= 0.1 + 1e-6


def test_restarts_keep_each_rows_best():
    task = far_slope_task(400)
    found = Restarts(Steps(4, Surrogate(), "random"), 24)(task, task.images, task.labels + 1, torch.arange(400))
    assert found.broken.float().mean() == pytest.approx(1 - 0.975**24, abs=0.08)
    assert torch.equal(task.is_fooled_by(found.images), found.broken)


def test_the_trial_softens_only_where_that_gets_further():
    def chosen(task):
        return choose_surrogates(
            task, AttackResult(task.images.clone(), None, torch.zeros(len(task), dtype=torch.bool))
        )

    linear = Linear()
    assert chosen(task_for(linear.model, linear.images, linear.labels, Linf(1e-4))).best == Surrogate()
    assert chosen(far_slope_task(8)).best.temperature > 0
