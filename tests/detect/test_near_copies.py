import pytest
import torch
from torch.nn import functional as F

import traso
from traso.data.images import Images
from traso.data.near_copies import near_copy_groups
from traso.data.splits import in_part
from traso.detect.calibration import parts
from traso.detect.evaluation.performance import in_report
from traso.seeds import generator
from traso.steps.context import Context


def clips(count, frames, seed=0):
    """Frames that differ by noise, exposure and a shift, and the clip of each."""
    scenes = F.interpolate(torch.rand(count, 3, 5, 5, generator=generator(seed)), 34, mode="bilinear")
    random, found = generator(seed, frames), []
    for frame in range(frames):
        top, left = frame % 2, frame // 2 % 2
        noise = 0.02 * torch.randn(count, 3, 32, 32, generator=random)
        found.append(scenes[:, :, top : top + 32, left : left + 32] * (1 - frame % 5 / 20) + noise)
    return Images.of(torch.cat(found).clamp(0, 1)), torch.arange(count).repeat(frames)


def same_groups(one, other):
    return torch.equal(one[:, None] == one, other[:, None] == other)


@pytest.mark.parametrize(("count", "frames"), [(1, 1), (5, 1), (40, 2), (3, 30), (60, 10)])
def test_each_clip_is_one_group_in_any_order(count, frames):
    images, truth = clips(count, frames)
    order = torch.randperm(len(images), generator=generator(0))
    assert same_groups(near_copy_groups(images), truth)
    assert same_groups(near_copy_groups(images[order]), truth[order])


def test_images_that_are_only_alike_stay_apart(digits_test):
    assert len(near_copy_groups(digits_test).unique()) == len(digits_test)
    # One product on white, each in its own place, size and shade.
    place, size, shade = torch.rand(300, 7, 1, 1, generator=generator(0)).split([2, 2, 3], 1)
    grid = torch.stack(torch.meshgrid(*[torch.arange(32.0)] * 2, indexing="ij"))
    inside = (1 - ((grid - 14 - 4 * place) / (7 + 3 * size)).square().sum(1, keepdim=True)).mul(8).sigmoid()
    assert len(near_copy_groups(Images.of(1 - inside * (0.5 + 0.2 * shade))).unique()) > 290


@pytest.mark.parametrize("limit", [None, 150])
def test_a_clip_counts_once_and_stays_in_one_part(limit):
    images, truth = clips(50, 8)
    cut = parts.of_test_split(images, Context(limit=limit))
    fit, held = truth[cut.fit.index].tolist(), truth[cut.calibration.index].tolist()
    report = set(truth[in_report(images.keys, cut.kept_out)].tolist())
    assert len({*fit, *held, *report}) == len(fit) + len(held) + len(report) >= (45 if limit else 50)
    assert min(len(fit), len(held), len(report)) > 4


def test_near_copies_of_production_images_are_neither_learnt_from_nor_reported_on():
    images, truth = clips(50, 8)
    production = images[(truth < 25) & (images.index < 100)]
    cut = parts.of_production(production, images[100:], Context())
    assert sorted(truth[cut.calibration.index].tolist()) == list(range(25))
    assert min(truth[cut.fit.index].min(), truth[in_report(images.keys, cut.kept_out)].min()) >= 25
    again = parts.of_production_alone(production, Context(), learnt=production.keys[:5])
    assert sorted(truth[again.calibration.index].tolist()) == list(range(5, 25))


def test_a_guard_counts_scenes_and_reports_on_no_frame_of_them(digits_model, digits_test):
    pixels = digits_test.read().repeat(4, 1, 1, 1)
    pixels = (pixels + 0.01 * torch.randn(pixels.shape, generator=generator(0))).clamp(0, 1)
    detector = traso.calibrate(digits_model, pixels, transform="flip").detector
    assert len(detector.thresholds.reference) == pytest.approx(0.3 * len(digits_test), rel=0.2)
    keys = Images.of(pixels).keys
    assert in_report(keys, detector.seen_keys).sum() < 0.7 * in_part(keys, "report").sum()
