"""Drift: its false-alarm rate, what it finds, and the guard's window."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy import stats

import traso
from tests.detecting import report_part
from traso.detect import drift
from traso.detect.drift import measure_drift
from traso.seeds import generator


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=generator(seed, shape))


@pytest.mark.parametrize(
    ("calibration", "batch", "shape"),
    [(100, 2000, torch.clone), (1000, 25, torch.clone), (300, 301, torch.round), (300, 301, torch.relu)],
    ids=["a batch far larger than the calibration", "a small batch", "few values", "half of them tied"],
)
def test_false_alarms_stay_within_the_level(calibration, batch, shape):
    pairs = zip(shape(normal(300, calibration)), shape(normal(300, batch)), strict=True)
    p_values = torch.tensor([measure_drift(*pair).p_value for pair in pairs])
    assert (p_values <= drift.LEVEL).sum() <= 5
    assert (p_values <= 0.2).double().mean() <= 0.2


def test_a_tie_that_rounding_has_split_is_no_drift():
    assert not measure_drift(normal(1000).clamp_min(0.1), normal(1001).clamp_min(0.1) * (1 + 1e-5))


@pytest.mark.parametrize(
    ("change", "kind", "share"),
    [
        (lambda x: x + 0.5, "bulk", 0.2),
        (lambda x: x - 0.5, "bulk", 0.2),
        (lambda x: x / 2, "bulk", 0.16),
        (lambda x: x + 9, "bulk", 1),
        (lambda x: x * 0, "bulk", 0.5),
        (lambda x: x + 9 * (torch.arange(1000) < 20), "tail", 0.02),
        (lambda x: x - 4 * (torch.arange(1000) < 300), "tail", 0.3),
        (lambda x: x.masked_fill(torch.arange(1000) < 100, torch.nan), "tail", 0.1),
    ],
)
def test_a_moved_bulk_is_told_from_a_heavy_tail(change, kind, share):
    found = measure_drift(normal(3000), change(normal(1000)))
    assert (found.kind, found.share) == (kind, pytest.approx(share, rel=0.25))


@pytest.mark.parametrize(
    ("beyond", "m", "rank", "n"), [(0, 20, 1, 59), (3, 20, 1, 59), (20, 20, 6, 59), (900, 9000, 9, 99)]
)
def test_the_count_in_a_tail_is_beta_binomial(beyond, m, rank, n):
    expected = stats.betabinom.sf(beyond - 1, m, rank, n + 1 - rank)
    assert drift._exceedance_chance(beyond, m, rank, n) == pytest.approx(expected, abs=1e-9)


def test_a_few_images_say_nothing():
    assert measure_drift(normal(3000), normal(5) + 9) == drift.Drift("none", None, 0, 5)


def test_a_guard_watches_its_latest_images(digits_model, digits_test):
    guard = traso.calibrate(digits_model, digits_test.read(), method="margin")
    clean, guard.window, guard.on_error = report_part(digits_test).read(), 200, "skip"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(guard, clean[:160].split(8)))
    guard([b"no image"] * 30)
    assert (guard.drift().kind, guard.drift().count) == ("none", 160)
    faded = guard(clean / 2)
    assert (guard.drift().kind, guard.drift().count) == ("bulk", 200)
    guard(clean)
    assert (guard.drift().kind, faded.drift.kind) == ("none", "bulk")
    bursts = guard(clean[:25].repeat_interleave(20, 0) * torch.linspace(0.999, 1, 500).view(-1, 1, 1, 1))
    assert measure_drift(guard.detector.thresholds.reference, bursts.distance)
    assert (bursts.drift.kind, bursts.drift.count) == ("none", 25)
    assert pickle.loads(pickle.dumps(guard)).drift().count == 0
    guard.reset_drift()
    assert guard.drift().p_value is None
    guard.window = 0
    with pytest.raises(traso.InputError, match="window"):
        guard.drift()
