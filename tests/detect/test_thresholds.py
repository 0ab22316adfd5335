from decimal import Decimal, localcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import traso
from tests.detecting import calibrated, parts_of, report_part
from traso import InputError
from traso.data.images import Images
from traso.data.splits import in_part
from traso.detect.calibration.calibrator import Calibration
from traso.detect.calibration.guarantee import images_needed, tail_count
from traso.detect.calibration.thresholds import Thresholds, cuts_by_score
from traso.detect.detection import detect
from traso.detect.detector import Fitted
from traso.detect.detectors.distance import kl_divergence
from traso.detect.detectors.methods import DetectionMethod
from traso.detect.evaluation.curves import AUROC
from traso.detect.evaluation.performance import performance
from traso.detect.transforms.table import Transform
from traso.evaluation.result import Column, Evaluation
from traso.rates import Rate
from traso.runtime import Runtime, RuntimeOptions
from traso.threats import STANDARD


def exact_kl(logits, other):
    with localcontext(prec=400):
        p, q = ([Decimal(z).exp() for z in row.tolist()] for row in (logits, other))
        return float(sum(a / sum(p) * (a / sum(p) / (b / sum(q))).ln() for a, b in zip(p, q, strict=True)))


@given(st.sampled_from([1, 10, 25]), st.sampled_from([1e-3, 1, 200]), st.integers(0, 3))
def test_kl_is_exact_from_tiny_to_huge(confidence, change, seed):
    logits, noise = torch.randn(2, 5, generator=torch.Generator().manual_seed(seed))
    logits, other = confidence * logits, confidence * logits + change * noise
    assert float(kl_divergence(logits[None], other[None])) == pytest.approx(exact_kl(logits, other), rel=1e-6, abs=0)


@pytest.mark.parametrize(("fpr", "counts", "least"), [(0.05, [2, 17, 39, 84, 225], 93), (0.01, [0, 2, 5, 13, 39], 473)])
def test_the_counts_are_the_binomials(fpr, counts, least):
    assert [tail_count(n, fpr) for n in (100, 500, 1000, 2000, 5000)] == counts
    assert images_needed(2, fpr) == least


def test_the_true_rate_exceeds_the_target_in_one_calibration_of_twenty_at_most():
    # For uniform scores, the true rate is the length of the two tails.
    scores = torch.rand(4000, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    placed = [Thresholds.place(row, tail_count(500, 0.05), 0.3) for row in scores]
    true_rates = torch.tensor([each.lower + 1 - each.upper for each in placed])
    assert 0.02 < (true_rates > 0.05).double().mean() <= 0.05
    assert float(true_rates.quantile(0.95)) == pytest.approx(placed[0].fpr_bound, rel=0.03)


def test_only_what_lies_strictly_outside_is_flagged():
    scores = torch.arange(1.0, 101.0).double()
    dual, single = Thresholds.place(scores, 5, 0.4), Thresholds.place(scores, 5, 0)
    assert (dual.lower, dual.upper, single.lower, single.upper) == (2, 98, -torch.inf, 96)
    probes = torch.tensor([0, 1.9, 2, 98, 98.1, torch.nan]).double()
    assert dual.side(probes).tolist() == [-1, -1, 0, 0, 1, 1]
    assert single.side(probes).tolist() == [0, 0, 0, 1, 1, 1]


def test_the_thresholds_are_the_widest_that_any_harmless_change_needs():
    scores, nothing = torch.arange(1.0, 301.0).double(), torch.zeros(0, dtype=torch.long)
    varied = {"noise": scores[:200] + 150, "jpeg": scores - 50}

    def thresholds(method, fpr):
        fitted = Fitted(DetectionMethod(method), DetectionMethod(method).new())
        return Calibration(fitted, scores.long(), scores, (1, 8, 8), nothing, varied=varied).detector(fpr).thresholds

    # At 5%, the tails hold 9 of 300 scores, and 5 of 200.
    one, two = thresholds("fs", 0.05), thresholds("margin", 0.05)
    assert (one.lower, one.upper, two.lower, two.upper) == (-torch.inf, 346, -46, 348)
    assert one.fpr_bound == pytest.approx(stats.beta.ppf(0.95, 5, 196))
    with pytest.raises(InputError, match="200 images under each harmless change"):
        thresholds("fs", 0.01)


def test_nothing_is_chosen_on_the_calibration_or_report_images(digits_model, digits_test):
    def run(spoilt):
        def fetch(rows):
            return digits_test.fetch(rows) * ~in_part(digits_test.keys[rows], spoilt).numpy()[:, None, None, None]

        return calibrated(Runtime(digits_model, digits_test), digits_test, fetch=spoilt and fetch)

    plain, spoilt = run(None), run("report")
    assert plain.fitted.scorer.transform == spoilt.fitted.scorer.transform
    assert torch.equal(plain.scores, spoilt.scores)
    assert torch.equal(plain.source_index, parts_of(digits_test).calibration.index)
    assert len(plain.fitted.fit_scores["clean"]) == len(parts_of(digits_test).fit)
    assert plain.fitted.scorer.finalists[0][2] > 0.2


def test_too_few_images_are_refused_with_the_number_needed(digits_model, digits_test):
    few = digits_test[:200]
    many_copies = few[torch.arange(200).repeat(5)]
    for images in (few, many_copies):
        with pytest.raises(InputError, match="needs 93 calibration images"):
            traso.calibrate(digits_model, images.read(), images.labels, transform="flip")


def test_verdicts_are_the_same_in_any_batch_and_follow_the_formula(digits_model, digits_test):
    transform, report = Transform.parse("noise:0.05"), report_part(digits_test)
    detector = calibrated(Runtime(digits_model, digits_test), digits_test, transform=str(transform)).detector()
    one, many = (
        detect(Runtime(digits_model, report, RuntimeOptions(batch_size=n)), detector, report) for n in (1, 100)
    )
    assert torch.equal(one.side, many.side)
    assert 0 < many.flagged.double().mean() < 0.08
    p, q = (digits_model(x).detach().double().softmax(1) for x in (report.read(), transform(report.read())))
    assert torch.allclose(many.distance, (p * (p / q).log()).sum(1), rtol=1e-2, atol=1e-12)


def test_detector_figures_count_the_right_images():
    # Five report images, of which the last is wrong, and then one from the fit part.
    keys, labels = torch.tensor([-1] * 5 + [0]), torch.zeros(6, dtype=torch.long)

    def column(wrong, scores):
        return Column(STANDARD, torch.tensor(wrong), {}, torch.tensor(scores).double())

    columns = {
        "a": column([1, 1, 0, 0, 1, 1], [50, 200, 50, 50, 50, 50]),
        "b": column([0, 1, 1, 0, 1, 1], [50, 0, 50, 0, 50, 50]),
    }
    clean = column([0, 0, 0, 0, 1, 0], [50, 50, 50, 200, 50, 200])
    result = Evaluation(torch.arange(6), keys, labels, clean.predictions, clean.scores, columns, [STANDARD], {})
    found = performance(result, Thresholds.place(torch.arange(1.0, 101.0).double(), 4, 0.5), in_part(keys, "report"))
    assert (found.fpr, found.accepted, found.undetected) == (Rate(1, 5), Rate(3, 5), Rate(2, 4))
    assert (found.attacks["a"].tpr, found.attacks["a"].undetected) == (Rate(1, 2), Rate(1, 4))
    assert found.fooled == Rate(3, 4)
    assert found.attacks["a"].auc.value == pytest.approx(0.65)


def test_a_transformation_that_changes_no_clean_image_is_not_chosen(digits_model, digits_test):
    images = Images.of(digits_test.read().round(), digits_test.labels)
    assert "bit-depth" not in calibrated(Runtime(digits_model, images), images, eps=0.2).fitted.scorer.transform


@given(st.sampled_from([0, 0.2, 0.5]), st.integers(2, 20), st.integers(0, 5))
def test_an_image_is_flagged_just_where_its_p_value_is_within_the_tails(share, count, seed):
    reference, scores = torch.randn(2, 199, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    thresholds = Thresholds.place(reference, count, share)
    scores = torch.cat([2 * scores, reference])
    assert torch.equal(thresholds.p_values(scores) <= count / 200 + 1e-12, thresholds.flags(scores))


def test_p_values_of_clean_scores_are_uniform():
    reference, scores = torch.randn(2, 20_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    p_values = Thresholds.place(reference, 1000, 0.3).p_values(scores)
    assert [float((p_values <= p).double().mean()) for p in (0.01, 0.2, 0.7)] == pytest.approx(
        [0.01, 0.2, 0.7], rel=0.15
    )


@given(st.integers(0, 20))
def test_the_papers_rule_maximises_its_score(seed):
    clean, weak, strong = torch.randn(3, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    weak, strong = weak + 2, strong - 3
    lower, upper = cuts_by_score(clean, {"weak": weak, "strong": strong}, two_sided=True)

    def score(low, high, examples):
        return int(((clean >= low) & (clean <= high)).sum()) * int(((examples < low) | (examples > high)).sum())

    everything = torch.cat([clean, weak, strong])
    assert score(lower, torch.inf, strong) == max(score(cut, torch.inf, strong) for cut in everything)
    assert score(lower, upper, everything[40:]) == max(score(lower, cut, everything[40:]) for cut in everything)


def test_the_bound_holds_for_thresholds_that_were_chosen_elsewhere():
    scores = torch.rand(2000, 200, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    placed = [Thresholds.at(row, 0.03, 0.9) for row in scores]
    assert (placed[0].lower, placed[0].upper) == (0.03, 0.9)
    assert 0.005 < sum(each.fpr_bound < 0.13 for each in placed) / len(placed) <= 0.05


def test_the_area_is_scikit_learns():
    clean, adversarial = torch.randint(9, (2, 50), generator=torch.Generator().manual_seed(0)).double()
    expected = roc_auc_score([0] * 50 + [1] * 50, torch.cat([clean, adversarial + 2]))
    assert AUROC.of(clean, adversarial + 2).value == pytest.approx(expected)


def test_the_areas_error_is_its_spread_over_samples():
    samples = torch.randn(400, 2, 60, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    areas = [AUROC.of(clean, adversarial + 1) for clean, adversarial in samples]
    spread = torch.tensor([area.value for area in areas]).std()
    assert sum(area.error for area in areas) / len(areas) == pytest.approx(float(spread), rel=0.1)
