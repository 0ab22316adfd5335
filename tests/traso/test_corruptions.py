"""The common corruptions: their images against the reference's, and the accuracy under them."""

import pytest
import torch
from sklearn.datasets import load_sample_image

import traso
from benchmarks.corruptions import figures
from tests.stand_in import on_a_mac
from traso.corruptions.blur import _scattered
from traso.corruptions.corrupt import corrupt, draw_severities
from traso.corruptions.draws import Draws
from traso.corruptions.table import CORRUPTIONS
from traso.evaluation.corruptions import evaluate_corruptions
from traso.rates import ClusteredRate, Rate
from traso.runtime import Runtime

# The `figures` of imagecorruptions-imaug 1.1.5 on the `photograph`, at severities 2 and 5.
REFERENCE = {
    "gaussian_noise": [(1.3, 28.1, 52.8), (12.2, 73.7, 103.7)],
    "shot_noise": [(-1.0, 26.8, 52.1), (-5.8, 69.2, 101.1)],
    "impulse_noise": [(3.0, 36.9, 62.2), (13.3, 78.2, 109.7)],
    "defocus_blur": [(-0.5, 31.6, 5.7), (0.3, 39.6, 2.6)],
    "glass_blur": [(-1.1, 31.3, 7.8), (-0.7, 38.1, 4.1)],
    "motion_blur": [(1.1, 33.7, 12.3), (5.0, 43.7, 7.1)],
    "zoom_blur": [(-5.3, 41.5, 10.0), (-6.1, 45.9, 8.9)],
    "snow": [(64.2, 70.0, 42.3), (94.1, 99.9, 39.0)],
    "frost": [(72.0, 81.5, 29.3), (82.4, 95.2, 24.2)],
    "fog": [(35.4, 62.8, 12.2), (36.4, 69.9, 9.4)],
    "brightness": [(37.2, 39.9, 38.8), (85.2, 93.7, 39.7)],
    "contrast": [(-0.5, 43.3, 11.0), (-0.5, 58.8, 1.9)],
    "elastic_transform": [(-0.7, 37.9, 27.5), (-0.6, 45.2, 29.9)],
    "pixelate": [(0.5, 24.1, 22.3), (0.3, 31.8, 14.4)],
    "jpeg_compression": [(0.0, 19.7, 32.3), (1.0, 25.6, 30.4)],
}


@pytest.fixture(scope="module")
def photograph():
    return torch.tensor(load_sample_image("china.jpg")[100:324, 100:324]).permute(2, 0, 1)[None].contiguous() / 255


@pytest.fixture(scope="module")
def few(digits_test):
    return digits_test[:30].read(), digits_test.labels[:30]


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_images_have_the_statistics_of_the_reference(photograph, kind):
    # One draw decides the whole look of these three.
    copies, tolerance = (16, 0.12) if kind in ("motion_blur", "frost", "fog") else (2, 0.03)
    clean = photograph.repeat(copies, 1, 1, 1)
    for severity, (mean, change, detail) in zip((2, 5), REFERENCE[kind], strict=True):
        found = figures(corrupt(clean, torch.arange(copies), kind, torch.full((copies,), severity), 0), clean).tolist()
        assert found[1:] == pytest.approx([change, detail], rel=tolerance)
        # The reference rounds down, once or twice.
        assert found[0] == pytest.approx(mean, abs=1 + tolerance * change)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 21, 45), (4, 3, 2), (1, 1, 1)])
def test_an_image_is_corrupted_alike_in_any_batch_and_to_8_bits(shape):
    images, keys, severities = torch.rand(6, *shape), torch.arange(6) - 3, torch.tensor([5, 1, 5, 3, 5, 5])
    images[0], before = 0, torch.get_rng_state()
    for kind in CORRUPTIONS:
        together = corrupt(images, keys, kind, severities, 0)
        assert torch.equal(together, (together * 255).round().byte() / 255), kind
        for rows in ([4], [5, 3, 2]):
            assert torch.equal(corrupt(images[rows], keys[rows], kind, severities[rows], 0), together[rows]), kind
    assert torch.equal(torch.get_rng_state(), before)


def test_another_seed_or_key_gives_other_draws(photograph):
    twice, fives = photograph[:, :, :32, :48].repeat(2, 1, 1, 1), torch.full((2,), 5)
    made = {kind: [corrupt(twice, torch.arange(2), kind, fives, seed) for seed in (0, 1)] for kind in CORRUPTIONS}
    fixed = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}
    assert {kind for kind, (one, other) in made.items() if torch.equal(one, other)} == fixed
    assert {kind for kind, (one, _) in made.items() if torch.equal(*one)} == fixed


def test_another_device_makes_the_same_images():
    images, keys, severities = torch.rand(2, 3, 9, 12), torch.arange(2), torch.full((2,), 5)
    with on_a_mac():
        made = {kind: corrupt(images.to("mps"), keys, kind, severities, 0).cpu() for kind in CORRUPTIONS}
    for kind, there in made.items():
        assert torch.equal(there, corrupt(images, keys, kind, severities, 0)), kind


def test_constants_follow_the_size():
    sigma, radius = CORRUPTIONS["gaussian_noise"].constants["sigma"], CORRUPTIONS["defocus_blur"].constants["radius"]
    assert [sigma.at(side, 5) for side in (8, 32, 64, 224, 448)] == [0.1, 0.1, 0.18, 0.38, 0.38]
    assert [radius.at(side, 5) for side in (32, 120, 224, 448)] == pytest.approx([1.5, 6.5, 10, 20], abs=0.02)
    grey = torch.full((8, 1, 32, 300), 0.5)
    noisy = corrupt(grey, torch.arange(8), "gaussian_noise", torch.full((8,), 5), 0)
    assert float(noisy.std()) == pytest.approx(0.1, rel=0.02)


def test_glass_copies_pixels_as_a_loop_from_the_last_one_does():
    draws, again = (Draws.of(torch.zeros(1), torch.device("cpu")) for _ in range(2))
    down, across = again.uniform(2, 20, 24, low=-3, high=3)[0].floor().long().tolist()
    places = torch.arange(20 * 24).view(20, 24).tolist()
    for row in range(20 - 3, 3, -1):
        for column in range(24 - 3, 3, -1):
            places[row][column] = places[row + down[row][column]][column + across[row][column]]
    assert _scattered(draws, 20, 24, 3).view(20, 24).tolist() == places


def test_every_image_and_every_kind_meet_each_severity_alike():
    met = draw_severities(torch.arange(2000), 0)[:, :, None] == torch.arange(1, 6)
    assert (met.sum(1) == 3).all()
    assert (met.float().mean(0) - 0.2).abs().max() < 0.035


@pytest.mark.parametrize(("count", "a", "b"), [(100, 0.5, 0.3), (30, 2, 2), (60, 1, 0.04)])
def test_the_interval_holds_where_images_differ_in_difficulty(count, a, b):
    samples = torch.rand(500, count, 15) < torch.distributions.Beta(float(a), float(b)).sample((500, count, 1))
    honest, naive = (
        [own(hits).interval for hits in samples] for own in (ClusteredRate.of, lambda h: Rate.of(h.flatten()))
    )
    honest, naive = (sum(low <= a / (a + b) <= high for low, high in own) / 500 for own in (honest, naive))
    assert naive < 0.8 < 0.93 < honest


def test_one_verdict_an_image_gives_wilsons_interval():
    hits = torch.arange(50) < 41
    assert ClusteredRate.of(hits[:, None]).interval == pytest.approx(Rate.of(hits).interval)


def test_a_random_severity_is_a_sample_of_all_five_with_or_without_gradients(digits_model, few):
    every = traso.evaluate(digits_model, *few, corruptions="all").corruptions
    options = traso.RuntimeOptions(batch_size=7)
    result = traso.evaluate(lambda x: digits_model(x).detach().argmax(1), *few, corruptions=True, options=options)
    sampled = result.corruptions
    assert torch.equal(sampled.predictions, every.predictions.gather(2, sampled.severities.long() - 1))
    assert every.by_severity[1].value > every.by_severity[5].value
    assert every.accuracy.interval[1] < result.clean_accuracy.value
    assert [rate.total for rate in every.grid["fog"]] == [30] * 5


def test_only_an_attack_or_a_budget_brings_an_attack_and_the_figures_stay_apart(digits_model, few):
    few = [own[:8] for own in few]
    alone, both = (traso.evaluate(digits_model, *few, corruptions=True, **own) for own in ({}, {"eps": 0.001}))
    assert (alone.robust_accuracy, list(both.columns)) == (None, ["ensemble"])
    assert both.robust_accuracy == both.clean_accuracy
    assert both.corruptions.accuracy == alone.corruptions.accuracy
    assert both.corruptions.accuracy.value < both.robust_accuracy.value
    with pytest.raises(traso.InputError, match="'all'"):
        traso.evaluate(digits_model, *few, corruptions="fog")


def test_a_job_goes_on_from_its_journal_in_blocks_of_any_size(digits_model, digits_test):
    images, kept, computed = digits_test[:12], {}, []
    runtime = Runtime(digits_model, images)
    whole, runtime.block_size = evaluate_corruptions(runtime, images), 8

    def journal(name, compute):
        if name not in kept:
            kept[name] = compute()
            computed.append(len(kept[name]["predictions"]))
        return kept[name]

    evaluate_corruptions(runtime, images[:8], journal=journal)
    assert torch.equal(evaluate_corruptions(runtime, images, journal=journal).predictions, whole.predictions)
    assert computed == [8, 4]
