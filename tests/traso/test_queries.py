"""Attackers who can only ask: what they find, what they are shown, and what their figures may stand beside."""

import pytest
import torch

import traso
from tests.models import Linear, task_for
from traso import InputError
from traso.attacks.oracle import Oracle
from traso.threats import L2, Linf
from traso.threats.attacker import Attacker

LINEAR = Linear(classes=2, shape=(1, 5, 6), count=12)
MODEL, DATA = LINEAR.model, (LINEAR.images, LINEAR.labels)
ATTACKS = [
    ("scores", "linf", "square"),
    ("scores", "l2", "square"),
    ("labels", "linf", "rays"),
    ("labels", "l2", "walk"),
]


class Service:
    """Keeps all that it is sent."""

    def __init__(self):
        self.sent = []

    def __call__(self, images):
        self.sent.append(images.clone())
        return MODEL(images).detach()


@pytest.mark.parametrize(("norm", "method"), [("linf", "rays"), ("l2", "walk")])
def test_labels_break_exactly_the_images_within_reach(norm, method):
    eps = LINEAR.middle_budget(norm)
    result = traso.evaluate(MODEL, *DATA, eps=eps, norm=norm, access="labels", queries=400)
    robust, queries, metrics = result.robust(result.budget), result.columns[method].queries, result.metrics()
    assert torch.equal(robust, LINEAR.radius(norm) > eps)
    assert (queries[robust] == 400).all()
    assert metrics["median_queries"] == queries[~robust].median() < 200
    assert (metrics["access/labels"], metrics["query_limit"], metrics["reliable"]) == (True, 400, False)
    assert "labels only, 400 queries" in repr(result)


@pytest.mark.parametrize(("access", "norm", "method"), ATTACKS)
def test_a_service_gets_the_queries_that_are_counted_and_only_8_bit_ones(access, norm, method):
    images = (LINEAR.images * 255).round() / 255
    how = {"norm": norm, "access": access, "queries": 37, "quantize": True}
    data, idle, service = (images, MODEL(images).argmax(1)), Service(), Service()
    traso.attack(idle, *data, lambda task: task.images, eps=0.1, **how)
    eps = 1.5 * LINEAR.middle_budget(norm)
    found = traso.attack(service, *data, method, eps=eps, **how)
    sent = torch.cat(service.sent)[sum(map(len, idle.sent)) :]
    # The verifier's own pass over the examples is not the attacker's.
    assert len(sent) == found["queries"].sum() + (found["distance"] > 0).sum()
    assert found["queries"].min() < found["queries"].max() == 37
    assert torch.equal(sent, (sent * 255).round().clamp(0, 255) / 255)
    assert found["success"].any()


@pytest.mark.parametrize(("method", "shape"), [("rays", (3, 224, 224)), ("walk", (3, 224, 224)), ("walk", (1, 1, 3))])
def test_large_and_tiny_images_are_broken(method, shape):
    linear, norm = Linear(classes=2, shape=shape, count=2), {"rays": "linf", "walk": "l2"}[method]
    eps = min(0.4 if norm == "linf" else 90, 1000 * float(linear.radius(norm).max()))
    found = traso.attack(linear.model, linear.images, linear.labels, method, eps=eps, norm=norm, queries=60)
    assert found["success"].all()


def test_the_oracle_counts_each_images_queries_up_to_its_limit():
    oracle = Oracle(task_for(MODEL, *DATA, Linf(1e-4)), Attacker("labels", 3))
    owners = torch.tensor([2, 0, 2, 2, 2, 0, 2])
    other = LINEAR.images[LINEAR.labels != LINEAR.labels[2]][:1]
    answers = oracle.ask(owners, other.expand(7, -1, -1, -1))
    assert oracle.used[:4].tolist() == [2, 0, 3, 0]
    assert (answers[owners == 2] != LINEAR.labels[2]).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("budget", [Linf(2.6 / 255, quantize=True), L2(0.015, quantize=True)])
def test_rounding_takes_no_query_out_of_the_budget(budget):
    images, service = (LINEAR.images * 255).round() / 255, Service()
    task = task_for(traso.classifier(service), images, LINEAR.labels, budget)
    Oracle(task, Attacker("scores", 1)).ask(torch.arange(12), task.project(images + 1))
    assert budget.distance(service.sent[-1], images).max() <= budget.eps


def test_an_own_attack_sees_only_labels_and_is_stopped_at_the_limit():
    answers = []

    def endless(task):
        assert task.judged is None
        while True:
            answers.append(task.model(task.random_start()))

    found = traso.attack(MODEL, *DATA, endless, eps=3 * LINEAR.middle_budget("linf"), access="labels", queries=9)
    assert torch.cat(answers).unique().tolist() == [0, 1]
    assert found["success"].any()
    assert found["queries"][~found["success"]].unique().tolist() == [9]


@pytest.mark.parametrize(
    ("attack", "how", "words"),
    [
        ("pgd", {"access": "scores"}, "pgd needs gradients.*Use square"),
        ("ensemble", {"access": "labels", "norm": "l2"}, "Use walk"),
        ("square", {"access": "labels"}, "square needs scores"),
        ("rays", {"norm": "l2"}, "`norm` linf"),
        (None, {"access": "labels", "suite": "paper-detection"}, "suite needs gradients"),
        (None, {"access": "label"}, "Did you mean 'labels'"),
        (None, {"access": "labels", "queries": 0}, "count from 1"),
        (None, {"queries": 5}, "setting `queries`"),
        (None, {"baseline": Service()}, "baseline gives only scores"),
        (lambda task: task.runtime.gradient(task.images, task.margin), {"access": "scores"}, "takes gradients"),
        (lambda task: task.model(task.images.requires_grad_()), {"access": "scores"}, "takes gradients"),
        (lambda task: task.runtime.torch_model, {"access": "scores"}, "layers"),
        (lambda task: task.model(task.images[:5]), {"access": "labels"}, r"task\[rows\]"),
    ],
)
def test_what_needs_more_than_the_access_is_refused(attack, how, words):
    with pytest.raises(InputError, match=words):
        traso.evaluate(MODEL, *DATA, attack, **how)


def test_figures_of_two_attackers_are_never_put_together():
    how = {"eps": LINEAR.middle_budget("linf"), "access": "scores", "queries": 20}
    examples = traso.attack(MODEL, *DATA, **how)
    asked = traso.evaluate(MODEL, *DATA, "none", adversarial=examples)
    assert asked.budget.attacker == Attacker("scores", 20)
    assert torch.equal(asked.columns["square"].queries, examples["queries"])
    assert asked.robust(Linf(how["eps"])).sum() == 12 > asked.robust_accuracy.count
    for other in ({"access": "gradients"}, {"queries": 10}):
        for given in ({"adversarial": examples}, {"baseline": asked}):
            with pytest.raises(InputError, match="never mixed"):
                traso.evaluate(MODEL, *DATA, **other, **given)
    with pytest.raises(InputError, match="gives only scores"):
        traso.evaluate(Service(), *DATA, access="gradients")


def test_examples_from_another_model_count_for_any_attacker():
    examples = traso.attack(lambda x: 2 * MODEL(x).detach(), *DATA, "square", eps=0.4, queries=9)
    result = traso.evaluate(MODEL, *DATA, "none", adversarial=examples, access="labels")
    assert result.robust_accuracy.count == result.accuracy(result.columns["transfer-square"]).count < 12
