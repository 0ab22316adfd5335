"""A model against its baseline: the interval, the gate, the classes, and the pairing of images."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multinomial
from torch import nn

import traso
from tests.models import Linear, Wrapped, robust_by_closed_form
from traso.attacks.findings import FINDINGS
from traso.evaluation.comparison import BaselineComparison, Paired
from traso.evaluation.difference import Difference
from traso.evaluation.drop import judge_drop
from traso.rates import Rate, Z


def outcomes(total, losing, gaining, max_drop, runs=400):
    """The share of simulated comparisons with each verdict."""
    draws = np.random.default_rng(0).multinomial(total, [losing, gaining, 1 - losing - gaining], runs).tolist()
    found = Counter(judge_drop({"robust": Difference(lost, won, total)}, max_drop).met for lost, won, _ in draws)
    return {met: found[met] / runs for met in (True, False, None)}


def test_the_interval_is_tangos():
    # Bentur's 21 children, in Fagerland, Lydersen and Laake (2014).
    assert Difference(7, 1, 21).interval == pytest.approx((-0.517, -0.026), abs=5e-4)
    assert Difference(0, 0, 50).interval == pytest.approx((-(Z**2) / (50 + Z**2), Z**2 / (50 + Z**2)))
    # Where nothing was gained, the far end is Wilson's for the share that was lost.
    assert -Difference(9, 0, 40).interval[0] == pytest.approx(Rate(9, 40).interval[1])
    assert Difference(7, 1, 21).p_value == pytest.approx(9 / 256)


@given(st.integers(0, 300), st.integers(0, 300), st.integers(0, 300))
def test_the_interval_holds_its_estimate_and_turns_with_the_models(lost, gained, same):
    total = max(1, lost + gained + same)
    own, turned = Difference(lost, gained, total), Difference(gained, lost, total)
    assert -1 <= own.interval[0] <= own.value <= own.interval[1] <= 1
    assert own.interval == pytest.approx((-turned.interval[1], -turned.interval[0]), abs=1e-7)


@pytest.mark.parametrize("total", [10, 40])
def test_the_interval_covers_with_few_images_and_few_disagreements(total):
    counts = [(lost, won, total - lost - won) for lost in range(total + 1) for won in range(total + 1 - lost)]
    low, high = np.array([Difference(lost, won, total).interval for lost, won, _ in counts]).T
    for losing, gaining in [(0.01, 0.01), (0.05, 0.01), (0.1, 0.1), (0.2, 0.05), (0.3, 0.3), (0.5, 0.1)]:
        chances, true = multinomial.pmf(counts, total, [losing, gaining, 1 - losing - gaining]), gaining - losing
        assert chances[(low <= true) & (true <= high)].sum() > 0.92, (losing, gaining)


def test_noise_does_not_trip_the_gate_and_a_real_drop_does():
    assert outcomes(1500, 0.05, 0.05, 0.02)[True] > 0.995
    assert outcomes(1500, 0.06, 0.04, 0.02)[False] < 0.045
    assert outcomes(1500, 0.075, 0.025, 0.02)[False] > 0.93
    assert outcomes(5000, 0.05, 0.05, 0.0)[True] > 0.955


def test_few_images_neither_pass_nor_fail_unless_the_change_is_vast():
    assert outcomes(10, 0.05, 0.05, 0.02, runs=100)[None] > 0.97
    assert outcomes(200, 0.075, 0.025, 0.02, runs=100)[True] < 0.03
    assert [judge_drop({"clean": Difference(*own, 10)}, 0.02).met for own in ((8, 0), (0, 8))] == [False, True]


def test_the_images_that_it_asks_for_are_enough():
    (reason,) = judge_drop({"robust": Difference(10, 10, 200)}, 0.02).reasons
    asked = int(reason.split()[-1].rstrip(".").replace(",", ""))
    assert (asked < 1500, outcomes(asked, 0.05, 0.05, 0.02)[True] > 0.99) == (True, True)


def test_a_class_is_a_finding_only_beyond_the_noise_of_all_classes():
    random, labels = torch.Generator().manual_seed(0), torch.arange(1200) % 12

    def drops(chance):
        old, new = (torch.rand(1200, generator=random) < own for own in (0.7, chance))
        return BaselineComparison("old", labels, labels, {"clean": Paired(old, new)}).class_drops

    alike = [drops(0.7) for _ in range(60)]
    assert sum(any(drop.difference.p_value < 0.05 for drop in own) for own in alike) > 12
    assert sum(any(drop.significant for drop in own) for own in alike) <= 4
    assert [drop.label for drop in drops(torch.where(labels == 5, 0.3, 0.7)) if drop.significant] == [5]


class Releases:
    """Two linear models, whose robust images have a closed form."""

    def __init__(self):
        linear = Linear(count=60)
        self.old, self.new = linear.model, Linear(count=60).model
        self.new[1].weight.data += 0.2 * torch.randn(4, 108, generator=torch.Generator().manual_seed(1))
        self.new[1].bias.data = -0.5 * self.new[1].weight.data.sum(1)
        self.images, self.labels, self.eps = linear.images, linear.labels, linear.middle_budget("linf") / 2
        self.data = self.images, self.labels
        self.earlier = traso.evaluate(self.old, *self.data, eps=self.eps)
        was, now = (robust_by_closed_form(own[1], *self.data, self.eps) for own in (self.old, self.new))
        self.lost, self.expected = (was & ~now).nonzero()[:, 0], Difference.of(was, now)


@pytest.fixture(scope="module")
def pair():
    return Releases()


def test_a_model_and_its_evaluation_give_the_known_differences(pair):
    by_model = traso.evaluate(pair.new, *pair.data, eps=pair.eps, baseline=pair.old)
    followed = traso.evaluate(pair.new, *pair.data, baseline=pair.earlier)
    assert by_model.metrics() == followed.metrics()
    assert (followed.comparison.robust, min(pair.expected.lost, pair.expected.gained) > 0) == (pair.expected, True)
    assert torch.equal(followed.comparison.newly_breakable, pair.lost)
    assert followed.metrics()["baseline/robust_accuracy"] == pair.earlier.robust_accuracy.value


def test_images_pair_by_their_pixels_whatever_their_rows_and_class_numbers(pair):
    rows = torch.cat([torch.arange(59, -1, -1), torch.tensor([0, 0])])
    images, labels = (
        torch.cat([pair.images[rows], 1 - pair.images[:5]]),
        torch.cat([pair.labels[rows], pair.labels[:5]]),
    )
    reversed_outputs = Wrapped(pair.new, after=lambda logits: logits.flip(1))
    found = traso.evaluate(reversed_outputs, images, 3 - labels, baseline=pair.earlier).comparison
    assert found.robust == pair.expected
    assert rows[found.newly_breakable].sort().values.tolist() == pair.lost.tolist()


def test_a_baseline_that_met_something_else_is_refused(pair):
    weak = traso.evaluate(pair.old, *pair.data, "pgd-3", eps=pair.eps, step_size=0.001)
    unattacked = traso.evaluate(pair.old, *pair.data, "none")
    relabelled = torch.cat([(pair.labels[:1] + 1) % 4, pair.labels[1:]])
    for baseline, data, options, words in (
        (pair.earlier, (1 - pair.images, pair.labels), {}, "other images"),
        (pair.earlier, (pair.images, relabelled), {}, "other labels"),
        (pair.earlier, pair.data, {"eps": 0.3}, "and not at L∞ 0.3"),
        (pair.earlier, pair.data, {"norm": "l2"}, "and not at L2"),
        (pair.earlier, pair.data, {"attacks": "fgsm"}, "met ensemble"),
        (weak, pair.data, {"attacks": "pgd-3"}, "same settings"),
        (weak, pair.data, {"attacks": "pgd-3,ensemble", "step_size": 0.001}, "weaker attacks"),
        (unattacked, pair.data, {"attacks": "fgsm"}, "not attacked"),
        ("old.h5", pair.data, {}, "load_evaluation"),
        (nn.Linear(5, 4), pair.data, {}, "In the baseline"),
    ):
        with pytest.raises(traso.InputError, match=words):
            traso.evaluate(pair.new, *data, baseline=baseline, **options)
    assert traso.evaluate(pair.new, *pair.data, baseline=weak).attacks == weak.attacks
    named = [traso.classifier(pair.old, classes=list(own)) for own in ("abcd", "dcba")]
    with pytest.raises(traso.InputError, match="another order"):
        traso.evaluate(named[0], *pair.data, baseline=named[1])


def test_an_attack_that_an_evaluation_names_is_never_loaded_from_a_file(pair, tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    edited = replace(pair.earlier, attacks=[{"name": f"{tmp_path}/mine.py:run"}])
    found = traso.evaluate(pair.new, *pair.data, baseline=edited)
    assert (found.attacks, "only clean accuracy" in found.comparison.notes[0]) == ([], True)


def test_an_unreliable_figure_on_either_side_meets_no_gate(pair):
    def verdict(baseline, *attacks):
        return traso.evaluate(pair.new, *pair.data, *attacks, baseline=baseline).comparison.verdict(1.0)

    masked = replace(pair.earlier, findings={"masked": FINDINGS["masked"]})
    assert (verdict(pair.earlier).met, verdict(masked).met, verdict(masked, "none").met) == (True, False, True)
    assert "the baseline are unreliable" in verdict(masked).reasons[0]
    # As 0.3.0 left it, with no finding about its attacks.
    simple = replace(traso.evaluate(pair.old, *pair.data, "fgsm", eps=pair.eps), findings={})
    assert "both models are unreliable" in verdict(simple).reasons[0]
