"""L1, L0, patches, poses, unions and the curve, against a linear model's closed forms."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as T

import traso
from tests.models import Linear
from traso import L0, L1, L2, InputError, Linf, Patch, Spatial
from traso.search.strategy import Strategy
from traso.threats import Union
from traso.training.turns import Turns

LINEAR = Linear(count=20)
DATA = LINEAR.model, LINEAR.images, LINEAR.labels
GAPS = LINEAR.logits.amax(1, keepdim=True) - LINEAR.logits
# For each image and class: the slope of the margin, and how far each value can go along it.
SLOPES = (LINEAR.weight[None] - LINEAR.weight[LINEAR.labels][:, None]).view(20, 4, 3, 6, 6)
ROOMS = torch.where(SLOPES > 0, 1 - LINEAR.images[:, None], LINEAR.images[:, None])
GAINS = (SLOPES.abs() * ROOMS).sum(2)


def nearest_class(sizes):
    return sizes.where(GAPS > 0, torch.inf).amin(1)


def radius(norm):
    """The steepest values go to their ends first, and the most useful pixels."""
    if norm == "l0":
        gained = GAINS.flatten(2).sort(descending=True).values.cumsum(2)
        return nearest_class((gained <= GAPS[..., None]).sum(2) + 1.0)
    if norm != "l1":
        return LINEAR.radius(norm)
    slopes, order = SLOPES.abs().flatten(2).sort(descending=True)
    gains = slopes * ROOMS.flatten(2).gather(2, order)
    left = GAPS[..., None] - (gains.cumsum(2) - gains)
    return nearest_class((left.clamp_min(0).minimum(gains) / slopes).sum(2))


def robust_to_patch(side):
    return ((side**2 * F.avg_pool2d(GAINS, side, 1)).amax((2, 3)) <= GAPS).all(1)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_the_curve_is_the_closed_forms(norm):
    result = traso.evaluate(*DATA, "none", norm=norm, eps=1, curve=True)
    ratios = result.curves[norm] / radius(norm)
    assert 1 - 1e-4 <= ratios.min() <= ratios.max() <= 1.01
    assert result.metrics()["median_distance"] == pytest.approx(float(radius(norm).median()), rel=0.01)


def test_the_curve_of_8_bit_examples_is_whole_grey_levels():
    images = (LINEAR.images * 255).round() / 255
    levels = 255 * traso.evaluate(LINEAR.model, images, LINEAR.labels, "none", curve=True, quantize=True).curves["linf"]
    assert torch.allclose(levels, levels.round(), atol=1e-3)
    assert (levels - 255 * radius("linf")).abs().max() < 2


def test_each_threat_and_their_union_have_the_closed_forms_survivors():
    size = float(radius("l1").sort().values[12:14].mean())
    exact = {L1(size): radius("l1") > size, L0(1): radius("l0") > 1, Patch(2): robust_to_patch(2)}
    for threat, robust in exact.items():
        assert torch.equal((result := traso.evaluate(*DATA, threat=threat)).robust(threat), robust)
        assert result.reliable
    eps = LINEAR.middle_budget("linf")
    result = traso.evaluate(*DATA, threat=[f"l1:{size}", f"linf:{eps}"])
    both = exact[L1(size)] & (radius("linf") > eps)
    assert torch.equal(result.robust(result.budget), both)
    assert result.metrics()["robust_accuracy"] == both.sum().item() / 20 > 0
    assert result.metrics()[f"robust_accuracy/{L1(size).key}"] == exact[L1(size)].sum().item() / 20


def test_a_pose_is_torchvisions_rotation_and_then_a_shift():
    images = torch.rand(1, 3, 9, 13)
    rotated = T.rotate(images, 20, T.InterpolationMode.BILINEAR)
    assert torch.allclose(Spatial(30).posed(images, torch.tensor([[20.0, 0, 0]])), rotated, atol=1e-4)
    shifted = Spatial(30).posed(images, torch.tensor([[20.0, 3, 0]]))
    assert torch.allclose(shifted[..., 3:], rotated[..., :-3], atol=1e-4)


@pytest.mark.parametrize("threat", [Spatial(1, shift=0.03), Spatial(0, shift=0.08)])
def test_a_survivor_has_met_every_pose_even_without_gradients(threat):
    answers = [LINEAR.model(threat.posed(LINEAR.images, pose.expand(20, 3))).argmax(1) for pose in threat.poses]
    robust = (torch.stack(answers) == LINEAR.labels).all(0)
    for model in (LINEAR.model, lambda images: LINEAR.model(images)):
        result = traso.evaluate(model, LINEAR.images, LINEAR.labels, threat=threat)
        assert torch.equal(result.robust(threat), robust)
        assert (result.reliable, 0 < robust.sum() < 20) == (True, True)


def test_any_judges_a_transformation_as_it_is():
    def mirror(task):
        return task.images.flip(3)

    result = traso.evaluate(*DATA, mirror, threat="any")
    assert torch.equal(result.robust(result.budget), LINEAR.model(LINEAR.images.flip(3)).argmax(1) == LINEAR.labels)


@given(st.sampled_from([L1, L0, Patch]), st.floats(0, 7), st.floats(0, 3), st.booleans(), st.integers(0, 99))
def test_admitted_examples_are_allowed_and_stay_as_they_are(kind, eps, spread, quantize, seed):
    random, threat = torch.Generator().manual_seed(seed), kind(eps, quantize)
    clean = torch.randint(256, (3, 3, 7, 12), generator=random) / 255
    valid = threat.project_and_round(clean + spread * torch.randn(clean.shape, generator=random), clean)
    assert threat.contains(valid, clean).all()
    assert 0 <= valid.min() <= valid.max() <= 1
    assert torch.allclose(threat.project_and_round(valid, clean), valid, rtol=0, atol=1e-6)


def test_the_projection_in_l1_spends_what_the_pixel_range_cuts_off():
    clean, wanted = torch.tensor([0.9, 0.0]).view(1, 1, 1, 2), torch.tensor([5.0, 1.0]).view(1, 1, 1, 2)
    assert L1(0.5).project(wanted, clean).flatten().tolist() == pytest.approx([1.0, 0.4], abs=1e-4)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"threat": "patch:7"}, "does not fit"),
        ({"threat": "l0:37"}, "more pixels"),
        ({"threat": "spatial:10,6"}, "moves all"),
        ({"threat": ["spatial:10,1", "spatial:20,1"]}, "one spatial"),
        ({"threat": "spatial:10,1", "attacks": "pgd"}, "follows gradients"),
        ({"threat": "patch:2", "curve": True}, "nearest needs"),
        ({"threat": "l1:2", "eps": 0.1}, "short form"),
        ({"threat": "l1:2,3"}, "one size"),
        ({"eps": float("inf")}, "finite"),
        ({"threat": "any"}, "your own"),
    ],
)
def test_a_threat_that_makes_no_sense_is_refused(how, words):
    with pytest.raises(InputError, match=words):
        traso.evaluate(*DATA, **how)


def test_each_batch_of_a_union_gets_a_threat_by_its_running_error():
    linf, l1, random = Linf(8 / 255), L1(12), torch.Generator().manual_seed(0)
    turns, drawn = Turns(Union.of_largest([linf, L2(0.5), l1])), []
    for _ in range(600):
        threat, strategy = turns.draw(Strategy(linf.eps / 2, linf.eps, 1), random)
        assert strategy.eps == pytest.approx(threat.eps / 2)
        turns.note(threat, torch.arange(10) < {linf: 2, l1: 6}[threat])
        drawn.append(threat == l1)
    assert sum(drawn[300:]) / 300 == pytest.approx(0.75, abs=0.06)
