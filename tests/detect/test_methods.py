"""One contract for every detection method, and each one's parts against a known answer."""

from functools import cache

import numpy as np
import pytest
import timm
import torch
from scipy import ndimage, stats
from sklearn.covariance import LedoitWolf
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KernelDensity as SklearnDensity
from sklearn.svm import SVC
from torch import nn

import traso
from tests.detecting import calibrated, parts_of, report_part
from tests.models import Linear, Wrapped, task_for
from traso import InputError
from traso.data.images import Images
from traso.data.splits import in_part
from traso.detect.detection import detect
from traso.detect.detectors import dnr as rejection
from traso.detect.detectors import learning
from traso.detect.detectors import nss as scene
from traso.detect.detectors.feature_squeezing import FeatureSqueezing, non_local_means
from traso.detect.detectors.kd_bu import KernelDensity, uncertainty
from traso.detect.detectors.layers import find_layers, run_with_features
from traso.detect.detectors.methods import METHODS
from traso.detect.detectors.view import View, measure
from traso.detect.evaluation.adaptive import adaptive
from traso.detect.evaluation.curves import AUROC
from traso.detect.transforms.variations import VARIATIONS, vary
from traso.models.builtin import ARCHITECTURES
from traso.runtime import Runtime, RuntimeOptions
from traso.seeds import generator, seeded
from traso.threats import Linf

RANDOM = torch.randn(300, 6, dtype=torch.float64, generator=generator(0))
LABELS = torch.arange(300) % 3


@pytest.fixture(scope="module")
def runtime(digits_model, digits_test):
    return Runtime(digits_model, digits_test)


@pytest.fixture(scope="module")
def detector_of(runtime, digits_test):
    """Nothing may be learnt from the report part, so here it cannot be read."""

    def fetch(rows):
        assert not in_part(digits_test.keys[rows], "report").any()
        return digits_test.fetch(rows)

    return cache(lambda method: calibrated(runtime, digits_test, method, fetch=fetch).detector())


@pytest.fixture(scope="module")
def report(digits_test):
    return report_part(digits_test)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_its_rate_and_tells_examples_apart(method, detector_of, runtime, digits_model, report):
    detector = detector_of(method)
    clean = detect(runtime, detector, report)
    assert clean.flagged.double().mean() < 0.07
    found = traso.attack(digits_model, report.read(), report.labels, "fgsm", eps=0.15)
    suspicion = detector.thresholds.suspicion
    attacked = detector.scores(runtime, found["images"][found["success"]])
    assert AUROC.of(suspicion(clean.distance), suspicion(attacked)).value > 0.6


@pytest.mark.parametrize("method", METHODS)
def test_an_image_gets_the_same_verdict_in_any_batch(method, detector_of, runtime, digits_model, digits_test):
    # Calibration images include the two that lie exactly on the thresholds.
    detector, images = detector_of(method), parts_of(digits_test).calibration
    order = torch.randperm(len(images), generator=generator(0))
    together = detect(runtime, detector, images)
    apart = detect(Runtime(digits_model, images, RuntimeOptions(batch_size=7)), detector, images[order])
    assert torch.equal(together.side[order], apart.side)
    assert torch.allclose(together.distance[order], apart.distance, rtol=2e-2, atol=5e-3 if method == "fused" else 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_adaptive_attack_gets_past_every_method(method, detector_of, runtime, digits_model, report):
    detector, images = detector_of(method), report[:24]
    task = task_for(digits_model, images.read(), images.labels, Linf(0.3))
    examples = task.project_and_round(adaptive(detector, task, steps=30))
    slipped = task.is_fooled_by(examples) & ~detector.thresholds.flags(detector.scores(runtime, examples))
    assert slipped.double().mean() >= 0.75


@pytest.mark.parametrize("method", METHODS)
def test_an_image_whose_logits_are_nan_is_never_benign(method, detector_of, runtime, report):
    detector, pixels = detector_of(method), report[:3].read()
    logits = runtime.logits(pixels).index_fill(0, torch.tensor([1]), torch.nan)
    assert detector.thresholds.flags(detector.scores(runtime, pixels, logits))[1]


def test_fused_stops_after_two_passes_for_most_clean_images(digits_test, runtime, report):
    # At this budget the model does not count as hardened.
    detector = calibrated(runtime, digits_test, "fused", eps=0.3).detector()
    fitted, pixels = detector.fitted, report.read()
    runtime.model.passes.clear()
    scores = fitted.scores(runtime, pixels)
    assert 2.15 < runtime.model.passes["forward"] / len(report) < 2.45
    assert len(scores.unique()) == len(report)
    runtime.model.passes.clear()
    fitted.scores(runtime, pixels[scores > detector.thresholds.upper])
    assert runtime.model.passes["forward"] == 3 * (scores > detector.thresholds.upper).sum() > 0


@pytest.mark.parametrize("kind", VARIATIONS)
def test_fused_keeps_its_rate_under_each_harmless_change(kind, detector_of, runtime, report):
    detector = detector_of("fused")
    assert detector.thresholds.flags(detector.scores(runtime, vary(report, kind, 1))).double().mean() < 0.06


def test_fused_for_a_fixed_camera_keeps_to_one_pass_and_changes_no_image(runtime, digits_test, report):
    calibration = calibrated(runtime, digits_test, "fused", max_passes=1, fit_attacks=["fgsm"], variation=False)
    runtime.model.passes.clear()
    calibration.fitted.scores(runtime, report.read())
    assert (runtime.model.passes, calibration.varied) == ({"forward": len(report)}, {})


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (ARCHITECTURES["resnet20"], ["bn1", "layer1", "layer2", "layer3"]),
        (ARCHITECTURES["small-cnn"], ["2", "5", "10", "12"]),
        (
            lambda: timm.create_model("test_vit", img_size=32),
            ["norm_pre", "blocks.1", "blocks.2", "blocks.3", "head_drop"],
        ),
        (lambda: Linear(shape=(3, 32, 32)).model, []),
    ],
)
def test_layers_are_found(build, expected):
    pixels = torch.rand(4, 3, 32, 32, generator=generator(0))
    with seeded(0):
        runtime = Runtime(build(), Images.of(pixels, torch.zeros(4, dtype=torch.long)))
    assert find_layers(runtime, pixels) == expected


def test_a_named_layer_gives_the_models_own_output_even_where_batchnorm_is_folded(runtime, digits_model, report):
    pixels = report[:5].read()
    assert find_layers(runtime, pixels, ["3", "0"]) == ["0", "3"]
    (cells,) = run_with_features(runtime, pixels, ["0"])[1]
    expected = digits_model.network[0]((pixels - digits_model.mean) / digits_model.std).mean((2, 3))
    assert torch.allclose(cells.mean(2), expected, atol=1e-5)
    with pytest.raises(InputError, match="Unknown layer"):
        find_layers(runtime, pixels, ["stem"])


def test_feature_squeezing_follows_its_formula():
    linear = Linear()
    pixels, runtime = linear.images, Runtime(linear.model, Images.of(linear.images, linear.labels))
    median = torch.from_numpy(ndimage.median_filter(pixels.numpy(), (1, 1, 2, 2), mode="reflect"))
    squeezed = [(pixels * 31).round() / 31, median, non_local_means(pixels)]
    changes = [(linear.model(x).softmax(1) - linear.logits.softmax(1)).abs().sum(1) for x in squeezed]
    assert torch.allclose(
        measure(runtime, FeatureSqueezing().score, pixels).float(), torch.stack(changes).amax(0), atol=1e-5
    )


@pytest.mark.parametrize("shape", [0.7, 1.0, 2.0])
def test_scene_statistics_recover_a_generalised_gaussian(shape):
    values = torch.from_numpy(stats.gennorm.rvs(shape, size=(1, 400_000), random_state=0))
    found = [float(value) for value in scene._asymmetric_gaussian(values)]
    assert found[0] == pytest.approx(shape, rel=0.02)
    assert found[1:] == pytest.approx([0, *[stats.gennorm.var(shape)] * 2], rel=0.03, abs=0.03)


def test_scene_statistics_are_eighteen_and_finite_on_a_flat_image():
    assert scene.scene_statistics(torch.zeros(1, 3, 5, 9)).isfinite().tolist() == [[True] * 18]


def test_mahalanobis_distances_are_scikit_learns():
    features = RANDOM @ RANDOM[:6] + LABELS[:, None]
    means = torch.stack([features[label == LABELS].mean(0) for label in range(3)])
    peer = LedoitWolf(assume_centered=True).fit(features - means[LABELS])
    found = learning.squared_distances(learning.fit_gaussians(features, LABELS), features)
    assert np.allclose(found[:, 1], peer.mahalanobis(features - means[1]))


def test_support_vector_margins_are_scikit_learns():
    features = RANDOM + LABELS[:, None]
    peer = OneVsRestClassifier(SVC(C=2, gamma=0.3)).fit(features, LABELS).decision_function(RANDOM)
    assert np.allclose(rejection._margins(rejection._fit_machines(features, LABELS, 2, 0.3), RANDOM), peer, atol=5e-3)


def test_the_kernel_density_is_scikit_learns_up_to_a_constant():
    scorer = KernelDensity()
    scorer.reference, scorer.labels = RANDOM, LABELS
    peer = SklearnDensity(bandwidth=0.7).fit(RANDOM[LABELS == 2]).score_samples(RANDOM[:9] / 2)
    assert np.ptp(scorer._density(RANDOM[:9] / 2, torch.full((9,), 2), 0.7).numpy() - peer) < 1e-5


def test_dropout_gives_the_variance_of_its_two_outcomes():
    # The logits are (0, 0) if the one feature is dropped, and (2 log 3, 0) if not: a softmax of 0.5 or 0.9.
    model = Wrapped(nn.Sequential(nn.Flatten(), nn.Dropout(0.5)), after=lambda x: torch.cat([x * np.log(3), 0 * x], 1))
    pixels = torch.ones(3, 1, 1, 1)
    view = View(Runtime(model, Images.of(pixels, torch.zeros(3, dtype=torch.long))), pixels)
    assert uncertainty(view).tolist() == pytest.approx([0.2**2] * 3, rel=0.1)
