"""Every attack against a known answer: a closed form, or a peer."""

import pytest
import torch
import torchattacks
from pyautoattack.autopgd_base import APGDAttack
from torch.nn import functional as F

import traso
from tests.models import Linear, task_for
from traso.attacks import losses
from traso.attacks.apgd import auto_step, checkpoints
from traso.attacks.deepfool import deepfool
from traso.attacks.pgd import fixed_step
from traso.attacks.pgd_loop import pgd_loop
from traso.models.copying import copy_model
from traso.threats import L2, Linf


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("method", ["fgsm", "bim", "pgd-50", "apgd"])
def test_two_classes_reach_the_best_perturbation(method, norm):
    linear, eps = Linear(classes=2), {"linf": 0.05, "l2": 0.3}[norm]
    slope = linear.weight[1 - linear.labels] - linear.weight[linear.labels]
    best = slope.sign() if norm == "linf" else F.normalize(slope)
    found = traso.attack(linear.model, linear.images, linear.labels, method, eps=eps, norm=norm)
    assert torch.allclose((found["images"] - linear.images).flatten(1), eps * best, atol=3e-4)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("method", ["apgd-t", "ensemble", "autoattack", "fab", "square"])
def test_exactly_the_images_within_reach_are_broken(method, norm):
    linear = Linear(classes=2 if method == "square" else 4, shape=(1, 8, 8), count=12)
    eps = linear.middle_budget(norm)
    result = traso.evaluate(linear.model, linear.images, linear.labels, method, eps=eps, norm=norm)
    robust, truth = result.robust(result.budget), linear.radius(norm) > eps
    if method == "square":
        assert robust[truth].all()
        assert not robust[linear.radius(norm) < 0.4 * eps].any()
    else:
        assert torch.equal(robust, truth)


@pytest.mark.parametrize("classes", [2, 3, 8, 100])
def test_the_ensemble_is_exact_for_any_number_of_classes(classes):
    linear = Linear(classes, count=60)
    eps = linear.middle_budget("linf")
    result = traso.evaluate(linear.model, linear.images, linear.labels, eps=eps)
    assert torch.equal(result.robust(result.budget), linear.radius("linf") > eps)
    assert result.reliable


def test_the_ensemble_finds_an_unlikely_class_that_is_easy_to_reach():
    linear = Linear(classes=20, count=1)
    layer, label = linear.model[1], int(linear.labels[0])
    last = int(linear.logits[0].argmin())
    layer.weight.data[last] *= 1000
    layer.bias.data[last] += linear.logits[0, last] - linear.model(linear.images)[0, last].detach()
    gap = float(linear.logits[0, label] - linear.logits[0, last])
    eps = 1.1 * gap / float((layer.weight.data[last] - layer.weight.data[label]).abs().sum())
    assert int(linear.model(linear.images).argmin()) == last
    assert traso.evaluate(linear.model, linear.images, linear.labels, eps=eps).robust_accuracy.count == 0


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_deepfool_lands_just_past_the_nearest_boundary(classes):
    linear = Linear(classes)
    found = traso.attack(linear.model, linear.images, linear.labels, "deepfool")
    assert found["success"].all()
    assert torch.allclose(found["distance"], 1.02 * (linear.radius("l2") + 1e-4), rtol=1e-2)


def test_deepfool_costs_no_more_for_a_thousand_classes_than_for_ten():
    linear = Linear(1000)
    task = task_for(linear.model, linear.images, linear.labels, L2(float("inf")))
    task.runtime.model.passes.clear()
    deepfool(task)
    assert task.runtime.model.passes["backward"] <= 2 * 9 * len(task)


def test_cw_with_a_search_nears_the_boundary_where_a_small_c_fails():
    linear = Linear(classes=2)
    settings = {"c": 1e-4, "steps": 200, "lr": 0.002}
    assert traso.attack(linear.model, linear.images, linear.labels, "cw", **settings)["success"].float().mean() < 0.3
    found = traso.attack(linear.model, linear.images, linear.labels, "cw", search=10, **settings)
    assert found["success"].all()
    assert (found["distance"] >= linear.radius("l2")).all()
    assert (found["distance"] / linear.radius("l2")).median() < 1.05


def test_cw_wins_by_its_confidence():
    linear = Linear()
    found = traso.attack(linear.model, linear.images, linear.labels, "cw", confidence=1.5)
    assert (losses.margin(linear.model(found["images"]), linear.labels) >= 1.5 - 1e-4).all()


@pytest.mark.parametrize("method", ["fgsm", "pgd", "apgd", "cw"])
def test_a_targeted_attack_reaches_its_target(method):
    linear = Linear()
    found = traso.attack(linear.model, linear.images, linear.labels, method, eps=0.2, target=2)
    assert (found["predictions"] == 2).all()
    assert torch.equal(found["success"], linear.labels != 2)
    random = traso.attack(linear.model, linear.images, linear.labels, method, eps=0.2, target="random")
    assert torch.equal(random["predictions"], random["targets"])
    assert (random["targets"] != linear.labels).all()


def test_restarts_only_add_to_what_is_broken(digits_model, digits_test):
    images, labels = digits_test.read(), digits_test.labels
    once, often = (
        traso.attack(digits_model, images, labels, eps=0.1, steps=2, step_size=0.04, restarts=n)["success"]
        for n in (1, 8)
    )
    assert often[once].all()
    assert often.sum() > once.sum()


def share_equal(ours, theirs):
    return float(((ours - theirs).abs().flatten(1).amax(1) < 1e-4).float().mean())


@pytest.mark.parametrize(
    ("method", "norm", "peer"),
    [
        ("fgsm", "linf", lambda model: torchattacks.FGSM(model, 0.1)),
        ("bim", "linf", lambda model: torchattacks.BIM(model, 0.1, 0.025, 10)),
        ("bim", "l2", lambda model: torchattacks.PGDL2(model, 0.1, 0.025, 10, random_start=False)),
    ],
)
def test_agreement_with_torchattacks(digits_model, digits_test, method, norm, peer):
    images, labels = digits_test[:200].read(), digits_test.labels[:200]
    # In float64, since the peer's cross-entropy loses its gradient to rounding where the model is confident.
    theirs = peer(copy_model(digits_model).double())(images.double(), labels).float()
    assert share_equal(traso.attack(digits_model, images, labels, method, eps=0.1, norm=norm)["images"], theirs) > 0.95


def test_pgd_agrees_with_torchattacks_from_the_same_start(digits_model, digits_test):
    images, labels = digits_test[:200].read(), digits_test.labels[:200]
    torch.manual_seed(3)
    start = (images + torch.empty_like(images).uniform_(-0.1, 0.1)).clamp(0, 1)
    torch.manual_seed(3)
    theirs = torchattacks.PGD(digits_model, 0.1, 0.025, 10)(images, labels)
    ours = pgd_loop(task_for(digits_model, images, labels, Linf(0.1)), start, fixed_step(0.025), 10).images
    assert share_equal(ours, theirs) > 0.9


@pytest.mark.parametrize(("method", "peer"), [("cw", torchattacks.CW), ("deepfool", torchattacks.DeepFool)])
def test_unbounded_attacks_are_as_good_as_torchattacks(digits_model, digits_test, method, peer):
    images, labels = digits_test[:60].read(), digits_test.labels[:60]
    ours = traso.attack(digits_model, images, labels, method)
    theirs = peer(copy_model(digits_model))(images, labels)
    success = ours["attempted"] & (digits_model(theirs).argmax(1) != labels)
    assert ours["success"].sum() >= success.sum() > 5
    both = success & ours["success"]
    assert ours["distance"][both].median() <= 1.05 * (theirs - images).flatten(1).norm(dim=1)[both].median()


def test_apgd_reviews_its_step_where_the_paper_says():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_apgd_climbs_as_high_as_its_authors_code(digits_model, digits_test):
    images, labels = digits_test[:200].read(), digits_test.labels[:200]
    peer = APGDAttack(digits_model, n_iter=100, eps=0.1, seed=0, device="cpu")
    peer.init_hyperparam(images)
    theirs = peer.attack_single_run(images, labels, x_init=images)[0]
    ours = pgd_loop(task_for(digits_model, images, labels, Linf(0.1)), images, auto_step(100), 100, keep_best=True)
    gap = ours.value - losses.log_odds(digits_model(theirs).detach(), labels)
    assert gap.mean().abs() < 0.02
    assert gap.abs().median() < 0.01


def test_losses_have_their_formulas_values():
    logits, label, target = torch.tensor([[4.0, 3.0, 1.0, 0.0]]), torch.tensor([0]), torch.tensor([2])
    assert F.softplus(losses.log_odds(logits, label)) == pytest.approx(float(F.cross_entropy(logits, label)))
    assert losses.margin(logits, label) == -1
    assert losses.margin(logits, label, target) == -3
    assert losses.dlr(logits, label) == pytest.approx(-1 / 3)
    assert losses.dlr(logits, label, target) == pytest.approx(-3 / 3.5)
