"""Each loss, way of making examples and add-on against its formula."""

import copy
from dataclasses import replace
from math import exp, log, tanh

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import traso
from tests.models import Linear, Wrapped, task_for
from traso.data.images import Images
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.team import Team
from traso.search.strategy import Strategy
from traso.seeds import generator, seeded
from traso.threats import Linf
from traso.training import examples
from traso.training.addons import averaging_share, logit_adjustment, perturbed_weights, update_average
from traso.training.augmentation import auto_augment, mirroring_keeps_classes, random_crop, random_shift
from traso.training.batchnorm import adopt_statistics, with_own_batchnorm
from traso.training.losses import OBJECTIVES, Batch
from traso.training.methods import METHODS, make_recipe

CLEAN, ATTACKED = [0.7, 0.2, 0.1], [0.2, 0.5, 0.3]
KL = sum(p * log(p / q) for p, q in zip(CLEAN, ATTACKED, strict=True))


def batch(done=1.0, scale=1.0, **fields):
    """Its "images" are their own logits."""
    logits = [(scale * torch.tensor([row, row]).log()).requires_grad_() for row in (CLEAN, ATTACKED)]
    return Batch(
        lambda z: z, *logits, torch.tensor([0, 0]), torch.tensor(done), survival=torch.tensor([0.2, 0.6]), **fields
    )


@pytest.mark.parametrize(
    ("name", "done", "expected"),
    [
        ("ce", 1, -log(0.2)),
        ("trades", 1, -log(0.7) + 6 * KL),
        ("mart", 1, -log(0.2) - log(1.0001 - 0.5) + 5 * 0.3 * KL),
        ("mail", 0.6, -log(0.2)),
        ("mail", 0.63, -log(0.2) * 3 / (1 + exp(10 * (0.2 - 0.5 + 0.5)))),
        ("gairat", 0.49, -log(0.2)),
        ("gairat", 0.5, -log(0.2) * 2 * (1 + tanh(2)) / (1 + tanh(2) + 1 + tanh(-2))),
    ],
)
def test_losses_have_their_formulas_values(name, done, expected):
    assert OBJECTIVES[name](batch(done))[0].item() == pytest.approx(expected, rel=1e-5)


def test_dajat_adds_the_jensen_shannon_divergence_of_the_views():
    view = [0.1, 0.1, 0.8]
    logits = torch.tensor([view] * 4).log()
    augmented = Batch(lambda z: z, logits, logits, torch.zeros(4, dtype=torch.long), torch.tensor(1.0))
    mean = [(p + 2 * q) / 3 for p, q in zip(CLEAN, view, strict=True)]
    base, other = (sum(p * log(p / m) for p, m in zip(own, mean, strict=True)) for own in (CLEAN, view))
    expected = (-log(0.7) + 11 * KL - 2 * log(0.1)) / 3 + 2 * (base + 2 * other) / 3
    assert OBJECTIVES["dajat"](batch(augmented=augmented)).tolist() == pytest.approx([expected] * 2, rel=1e-5)


def test_views_share_all_weights_but_batchnorms():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
    with_own_batchnorm(model)(torch.rand(4, 1, 2, 2)).square().sum().backward()
    assert (model[0].weight.grad is not None, model[1].weight.grad, model[1].running_mean.any()) == (True, None, False)


class OffsetNorm(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, 1 + self.weight, self.bias, self.training)


@pytest.mark.parametrize(
    ("norm", "frozen", "adopts"), [(nn.BatchNorm2d, 0, 1), (nn.BatchNorm2d, 1, 0), (OffsetNorm, 0, 0)]
)
def test_adopted_statistics_make_training_mode_compute_what_eval_mode_did(norm, frozen, adopts):
    layers = [nn.Conv2d(1, 4, 2), norm(4).requires_grad_(not frozen), nn.Tanh(), nn.Flatten()]
    model, images = nn.Sequential(*layers, nn.Linear(36, 3)).eval(), Images.of(torch.rand(200, 1, 4, 4))
    before = model(images.read())
    adopt_statistics(model, images, Runtime(model, images, RuntimeOptions("cpu", batch_size=64)))
    assert torch.allclose(model(images.read()), before, atol=1e-5)
    assert torch.allclose(model.train()(images.read()), before, atol=1e-5) == adopts


def test_label_smoothing():
    expected = -0.7 * log(0.2) - 0.1 * sum(map(log, ATTACKED))
    assert OBJECTIVES["ce"](batch(label_smoothing=0.3))[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["trades", "mart"])
def test_the_gradient_flows_through_the_clean_output_and_stays_finite(name):
    mild, extreme = batch(), batch(scale=200)
    assert torch.autograd.gradcheck(
        lambda clean: OBJECTIVES[name](Batch(mild.model, clean, mild.examples.double(), mild.labels, 1)),
        mild.images.detach().double().requires_grad_(),
    )
    OBJECTIVES[name](extreme).sum().backward()
    assert torch.cat([extreme.images.grad, extreme.examples.grad]).isfinite().all()


def ramp_task(count=400):
    """Class 0 while the only pixel is above 0.5. From 0.56, with a budget of 0.2 and steps of 0.02."""
    model = Wrapped(nn.Flatten(), after=lambda x: torch.cat([x, 0 * x + 0.5], 1))
    task = task_for(model, torch.full((count, 1, 1, 1), 0.56), torch.zeros(count, dtype=torch.long), Linf(0.2))
    start = replace(task, generator=task.generator.clone_state())
    return task, Strategy(0.2, 0.02, 20), start.random_start().flatten()


@pytest.mark.parametrize(("done", "extra_steps"), [(0.4, 0), (0.5, 1), (0.8, 2)])
def test_friendly_examples_stop_just_past_the_boundary(done, extra_steps):
    task, strategy, start = ramp_task()
    ends = examples.fat_attack(task, strategy, done).images.flatten()[start > 0.5]
    assert ends.mean() == pytest.approx(0.49 - 0.02 * extra_steps, abs=0.003)


def test_survival_counts_the_iterates_that_were_right():
    task, strategy, start = ramp_task()
    expected = ((start - 0.5) / 0.02).ceil().clamp_min(0) / 20
    assert torch.allclose(examples.gairat_attack(task, strategy, 1).survival, expected)


def test_a_noisy_step_is_not_projected_back():
    linear = Linear(classes=2)
    task = task_for(linear.model, linear.images, linear.labels, Linf(0.05))
    uphill = (linear.weight[1 - linear.labels] - linear.weight[linear.labels]).sign()
    moved = (examples.n_fgsm(task, Strategy(0.05, 0.05, 1), 0).images - linear.images).flatten(1) * uphill
    assert [moved.min(), moved.mean(), moved.max()] == pytest.approx([-0.05, 0.05, 0.15], abs=0.004)


def test_the_kl_attack_reaches_a_corner_along_the_models_slope():
    linear = Linear(classes=2)
    task = task_for(linear.model, linear.images, linear.labels, Linf(0.05))
    moved = (examples.trades_attack(task, Strategy.standard(task.budget), 0).images - linear.images).flatten(1)
    slope = linear.weight[1] - linear.weight[0]
    assert torch.allclose((moved @ slope).abs(), 0.05 * slope.abs().sum(), rtol=1e-3)


def test_weights_are_perturbed_uphill_by_their_share_and_put_back():
    model, inputs = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), torch.eye(3)
    before, uphill = copy.deepcopy(model.state_dict()), torch.arange(6.0).view(2, 3)
    with perturbed_weights(model, lambda: 0 * model(inputs).sum() + (model[0].weight * uphill).sum(), 0.01, Team()):
        expected = 0.01 * before["0.weight"].norm() * uphill / uphill.norm()
        assert torch.allclose(model[0].weight - before["0.weight"], expected, atol=1e-7)
        assert torch.equal(model[0].bias, before["0.bias"])
    assert all(torch.allclose(value, before[key], atol=1e-7) for key, value in model.state_dict().items())


@pytest.mark.parametrize(("step", "decay"), [(10, 0), (35, 11 / 20), (999, 0.99)])
def test_the_average_warms_up_to_its_horizon(step, decay):
    average, model = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    model.weight.data.zero_()
    model.running_var.zero_()
    update_average(average, model, torch.tensor(averaging_share(step, 1000)))
    assert [average.weight.item(), average.running_var.item()] == pytest.approx([decay] * 2, abs=1e-7)


def test_the_common_preset_gives_every_method_one_optimiser():
    recipes = [make_recipe(method, "common") for method in METHODS]
    assert len({(recipe.lr, recipe.weight_decay, recipe.schedule, recipe.epochs) for recipe in recipes}) == 1
    assert (make_recipe("mart").lr, make_recipe("mart", lr=0.5).lr) == (0.01, 0.5)


def test_handicaps_are_the_logarithms_of_the_classes_shares():
    labels = torch.tensor([0] * 8 + [1] * 2 + [3])
    assert logit_adjustment(labels.bincount()).tolist() == pytest.approx([0, log(2.5 / 4), 0, log(2.5 / 8)])


@pytest.mark.parametrize(
    ("method", "rates"),
    [
        # The first epoch at each rate, counted from 1.
        ("trades", {1: 0.1, 75: 0.01}),
        ("mart", {1: 0.01, 75: 1e-3, 90: 1e-4, 100: 1e-5}),
        ("fat", {1: 0.1, 60: 0.01, 90: 1e-3, 110: 5e-4}),
        ("gairat", {1: 0.1, 60: 0.01, 90: 1e-3, 110: 5e-4}),
        # These count from 0.
        ("mail", {1: 0.01, 76: 1e-3, 91: 1e-4, 101: 1e-5}),
        ("pgd-at", {1: 0.1, 101: 0.01, 151: 1e-3}),
    ],
)
def test_rates_drop_in_the_authors_epochs(method, rates):
    recipe, batches = make_recipe(method, "paper"), 390
    for epoch in range(1, recipe.epochs + 1):
        expected = rates[max(first for first in rates if first <= epoch)]
        for step in ((epoch - 1) * batches, epoch * batches - 1):
            assert recipe.rate(step / (recipe.epochs * batches)) == pytest.approx(expected)


@pytest.mark.parametrize(("name", "first"), [("gairat", 60), ("mail", 76)])
def test_weighting_begins_in_the_authors_epoch(name, first):
    before, after = (OBJECTIVES[name](batch(done / 120))[0].item() for done in (first - 1.01, first - 1))
    assert before == pytest.approx(-log(0.2))
    assert after != pytest.approx(-log(0.2))


def test_classes_that_are_each_others_mirror_images_are_learnt():
    labels, pixels = torch.arange(200) % 2, 0.5 * torch.rand(200, 1, 6, 6, generator=generator(0))
    pixels[torch.arange(200), :, :, 5 * labels] += 0.5
    with seeded(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    how = {"method": "standard", "epochs": 3, "batch_size": 16, "eps": 0.3, "checkpoint": "final"}
    assert traso.train(model, pixels, labels, **how).metrics["val/clean_accuracy"] == 1
    assert traso.train(model, pixels, labels, flips=True, **how).metrics["val/clean_accuracy"] < 0.9
    assert mirroring_keeps_classes(Images.of(pixels.transpose(2, 3), labels))


def test_digits_are_not_mirrored(digits_test):
    assert not mirroring_keeps_classes(digits_test)


@pytest.mark.parametrize("flips", [False, True])
def test_a_shift_moves_and_flips_whole_images(flips):
    image = torch.rand(1, 2, 8, 11, generator=generator(0))
    crops = [F.pad(image, (1,) * 4)[..., top : top + 8, left : left + 11] for top in range(3) for left in range(3)]
    possible = torch.cat(crops + [crop.flip(3) for crop in crops] * flips)
    shifted = random_shift(image.expand(300, -1, -1, -1), generator(0), flips=flips)
    assert torch.equal(shifted.unique(dim=0), possible.unique(dim=0))


@pytest.mark.parametrize("flips", [False, True])
def test_a_crop_is_a_rectangle_within_the_image(flips):
    """Each pixel holds its own place, so a crop shows where it came from."""
    places = torch.stack(torch.meshgrid(torch.linspace(0, 1, 50), torch.linspace(0, 1, 70), indexing="ij"))
    crops = random_crop(places.expand(400, -1, -1, -1), generator(0), flips=flips)
    height, width = (crops[:, :, -1, -1] - crops[:, :, 0, 0]).T
    assert torch.allclose(crops.diff(dim=3)[:, 1], (width / 69)[:, None, None], atol=1e-5)
    areas = height * width.abs()
    assert 0.6 - 1e-5 <= areas.min() < 0.62 < 0.95 < areas.max() <= 1
    assert (width < 0).float().mean() == pytest.approx(0.5 * flips, abs=0.07)


def test_autoaugment_takes_grey_and_colour_and_no_other():
    for pixels in (torch.rand(64, 1, 9, 9), torch.randint(256, (64, 3, 50, 60), dtype=torch.uint8)):
        changed = auto_augment(pixels)
        assert (changed.shape, changed.dtype, torch.equal(changed, pixels)) == (pixels.shape, pixels.dtype, False)
    with pytest.raises(traso.InputError, match="4 channels"):
        auto_augment(torch.rand(8, 4, 9, 9))
