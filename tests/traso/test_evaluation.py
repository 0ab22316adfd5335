"""What the figures mean."""

import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import cohen_kappa_score
from torch import nn

import traso
from tests.models import Wrapped
from traso.attacks.method import AttackMethod
from traso.attacks.methods import Attack, plan_attacks
from traso.data.images import Images
from traso.evaluation.run import evaluate
from traso.rates import Agreement, Rate
from traso.runtime import Runtime, RuntimeOptions
from traso.threats import L2, Linf

# Class 1 if the first pixel is above a half. The second pixel numbers the image.
THRESHOLD = Wrapped(nn.Identity(), after=lambda x: torch.stack([0.5 + 0 * x[:, 0, 0, 0], x[:, 0, 0, 0]], 1))


def flipping(name, numbers, budget=None):
    def run(task):
        images = task.images.clone()
        images[torch.isin((images[:, 0, 0, 1] * 100).round(), torch.tensor(numbers)), 0, 0, 0] = 0.45
        return images

    return Attack(name, AttackMethod(run), budget or Linf(0.2))


def scored(labels, attacks, budgets=None):
    pixels = torch.stack([torch.full((len(labels),), 0.6), torch.arange(len(labels)) / 100], 1)[:, None, None]
    images = Images.of(pixels, torch.tensor(labels))
    return evaluate(Runtime(THRESHOLD, images), images, attacks, budgets or [Linf(0.2)])


def test_images_that_were_wrong_count_against_accuracy_and_not_for_success():
    result = scored([1] * 8 + [0] * 2, [flipping("a", [0, 1, 2, 3, 4, 5, 9])])
    assert (result.clean_accuracy, result.robust_accuracy) == (Rate(8, 10), Rate(2, 10))
    assert Rate.of(result.broken_by(result.columns["a"])[result.correct]) == Rate(6, 8)
    metrics = result.metrics()
    assert (metrics["balanced_clean_accuracy"], metrics["balanced_robust_accuracy"]) == (0.5, 0.125)
    assert metrics["worst_class_clean_accuracy"] == 0


def test_robust_accuracy_is_the_worst_case_for_each_image():
    metrics = scored([1] * 4, [flipping("a", [1, 2]), flipping("b", [2, 3])]).metrics()
    assert (metrics["accuracy/a"], metrics["accuracy/b"], metrics["robust_accuracy"]) == (0.5, 0.5, 0.25)


def test_an_unbounded_attack_counts_only_within_the_budget():
    result = scored([1] * 4, [flipping("far", [0, 1], L2(float("inf")))], [Linf(0.1), Linf(0.2)])
    metrics = result.metrics()
    assert metrics["accuracy/far"] == metrics["robust_accuracy/linf-0.2"] == metrics["robust_accuracy"] == 0.5
    assert metrics["robust_accuracy/linf-0.1"] == 1
    assert "not_attacked" in result.findings


def test_each_budget_has_its_own_label_and_figure(digits_model, digits_test):
    metrics = traso.evaluate(
        digits_model, digits_test.read(), digits_test.labels, "pgd", eps=[0.1, 0, 8 / 255]
    ).metrics()
    curve = [metrics[f"robust_accuracy/linf-{size}"] for size in ("0", "8_255", "0.1")]
    assert metrics["clean_accuracy"] == curve[0] > curve[1] > curve[2] == metrics["robust_accuracy"]
    assert (metrics["accuracy/pgd/linf-8_255"], metrics["eps"]) == (curve[1], 0.1)


def test_only_an_accuracy_figure_stops_early(digits_model, digits_test):
    images, budget = digits_test[:100], Linf(0.5)
    runtime, backward = Runtime(digits_model, images), []
    for scorer in (None, lambda pixels, logits: logits[:, 0]):
        runtime.model.passes.clear()
        evaluate(runtime, images, plan_attacks(["pgd-50"], [budget]), [budget], scorer=scorer)
        backward.append(runtime.model.passes["backward"])
    assert backward[0] < 500
    assert backward[1] == 5000


def test_a_model_with_one_answer_is_unreliable():
    assert "one_answer" in scored([1, 1, 1, 0], [flipping("a", [])]).findings


def test_accuracy_near_chance_warns(digits_model, digits_test, caplog):
    traso.evaluate(digits_model, digits_test.read(), digits_test.labels, [])
    assert not caplog.text
    traso.evaluate(digits_model, digits_test.read(), digits_test.labels.flip(0), [])
    assert "near chance" in caplog.text


@pytest.mark.parametrize(("count", "total"), [(0, 10), (139, 500), (10, 10)])
def test_intervals_are_wilsons(count, total):
    assert Rate(count, total).interval == pytest.approx(tuple(binomtest(count, total).proportion_ci(method="wilson")))


def test_an_attack_at_a_larger_budget_says_nothing_about_a_smaller_one():
    assert "not_attacked" in scored([1] * 4, [flipping("a", [0, 1])], [Linf(0.1)]).findings


def test_a_detector_does_not_raise_the_robust_accuracy(digits_model, digits_test):
    digits_test = digits_test[:30]
    runtime, budget = Runtime(digits_model, digits_test, RuntimeOptions(precision="bfloat16")), Linf(0.1)
    plain, scoring = (
        evaluate(
            runtime,
            digits_test[digits_model(digits_test.read()).argmax(1) == digits_test.labels],
            plan_attacks(["ensemble"], [budget]),
            [budget],
            scorer=scorer,
        )
        for scorer in (None, lambda pixels, logits: logits[:, 0])
    )
    assert not (scoring.robust(budget) & ~plain.robust(budget)).any()


def test_only_a_figure_of_zero_is_reliable_without_the_ensemble(digits_model, digits_test):
    def reliable(attacks, *eps):
        return traso.evaluate(digits_model, digits_test[:30].read(), digits_test.labels[:30], attacks, eps=eps).reliable

    assert (reliable("pgd", 0.05), reliable("pgd", 0.6), reliable("pgd", 0.05, 0.6)) == (False, True, False)
    assert reliable("pgd,ensemble", 0.05, 0.6)


def test_without_an_attack_there_is_no_robust_accuracy(digits_model, digits_test):
    result = traso.evaluate(digits_model, digits_test.read(), digits_test.labels, [])
    assert (result.robust_accuracy, result.reliable) == (None, False)
    assert "robust" not in repr(result) + " ".join(result.metrics())


@pytest.mark.parametrize(
    ("right", "total", "classes", "near"),
    [
        (1, 30, 10, True),
        (0, 1, 10, True),
        (3, 12, 10, True),
        (1, 1, 10, False),
        (30, 100, 10, False),
        (54, 100, 2, True),
    ],
)
def test_near_chance(right, total, classes, near):
    labels = torch.arange(total) % classes
    predictions = torch.where(torch.arange(total) < right, labels, (labels + 1) % classes)
    assert Agreement.of(predictions, labels, classes).is_near_chance == near


def test_kappa_and_the_binomial_tail_are_those_of_the_libraries():
    labels, predictions = torch.randint(4, (2, 90), generator=torch.Generator().manual_seed(0))
    found = Agreement.of(predictions, labels, 5)
    assert found.kappa == pytest.approx(cohen_kappa_score(labels, predictions))
    assert found.p_value == pytest.approx(binomtest(found.rate.count, 90, found.chance, "greater").pvalue)
