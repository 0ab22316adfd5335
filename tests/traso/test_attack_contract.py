"""What every attack promises, whatever it is."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import traso
from tests.models import Linear
from traso import InputError
from traso.attacks.losses import margin
from traso.attacks.methods import METHODS, plan_attacks
from traso.attacks.suites import SUITES
from traso.runtime import RuntimeOptions
from traso.seeds import seeded
from traso.threats import STANDARD, THREATS, Linf

SIZES = {"linf": 0.2, "l2": 3.0, "l1": 30, "l0": 20, "patch": 7, "spatial": 60}
QUICK = {"apgd": {"steps": 10}, "apgd-t": {"steps": 10}, "fab": {"steps": 5}, "square": {"queries": 60}}
QUICK |= {"rays": {"queries": 60}, "walk": {"queries": 60}}


def small_model(channels=3, classes=5):
    with seeded(0):
        layers = [nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(3)]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(54, classes))
    model[1].running_var.fill_(0.01)
    # Near every boundary, so that even a weak attack has something to show.
    model[-1].bias.data -= copy.deepcopy(model).eval()(batch(model, 20, (channels, 11, 11))[0]).detach().mean(0)
    return model


def batch(model, count=5, shape=(3, 9, 13)):
    images = torch.randint(256, (count, *shape), generator=torch.Generator().manual_seed(0)) / 255
    return images, copy.deepcopy(model).eval()(images).argmax(1)


def assert_contract(method, norm="linf", count=5, shape=(3, 9, 13), **settings):
    if method in METHODS and not issubclass(THREATS[norm], METHODS[method].threats):
        (norm,) = (kind.norm for kind in METHODS[method].threats)
    model = small_model(shape[0])
    images, labels = batch(model, count, shape)
    before, pixels, eps = copy.deepcopy(model.state_dict()), images.clone(), SIZES[norm]
    states = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    found = traso.attack(
        model, images, labels, method, eps=eps, norm=norm, options=RuntimeOptions(batch_size=4), **settings
    )

    examples = found["images"]
    assert examples.shape == images.shape
    assert examples.dtype == torch.float32
    assert 0 <= examples.min() <= examples.max() <= 1
    if plan_attacks([method], [THREATS[norm](eps)])[0].budget.bounded:
        kind = torch.float32 if norm == "spatial" else torch.float64
        threat = THREATS[norm](eps, settings.get("quantize", False))
        assert threat.distance(examples.to(kind), images.to(kind)).max() <= eps + 1e-6
    assert model.training
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert torch.equal(images, pixels)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert np.array_equal(np.random.get_state()[1], states[1])  # noqa: NPY002
    lead = margin(model.eval()(examples), labels)
    assert torch.equal(found["success"][lead.abs() > 1e-5], lead[lead.abs() > 1e-5] > 0)
    return found


@pytest.mark.parametrize(
    ("norm", "count", "shape"), [("linf", 5, (3, 9, 13)), ("l2", 5, (1, 13, 9)), ("linf", 1, (1, 8, 8))]
)
@pytest.mark.parametrize("method", METHODS)
def test_contract(method, norm, count, shape):
    found = assert_contract(method, norm, count, shape, **QUICK.get(method, {}))
    assert found["success"].any() or count == 1


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("method", METHODS)
def test_quantized_examples_fit_an_8_bit_file(method, norm):
    found = assert_contract(method, norm, quantize=True, **QUICK.get(method, {}))
    assert torch.equal((found["images"] * 255).round().to(torch.uint8) / 255, found["images"])
    assert found["success"].any()


@pytest.mark.parametrize(("shape", "count", "quantize"), [((1, 13, 9), 5, False), ((3, 9, 13), 5, True)])
@pytest.mark.parametrize("norm", ["l1", "l0", "patch", "spatial"])
def test_the_other_threats_keep_the_contract(norm, shape, count, quantize):
    found = assert_contract("ensemble", norm, count, shape, quantize=quantize)
    assert found["success"].any()
    assert not quantize or torch.equal((found["images"] * 255).round() / 255, found["images"])


@pytest.mark.parametrize(
    ("method", "norm"), [("pgd-2", "l1"), ("pgd-2", "l0"), ("pgd-2", "patch"), ("ensemble", "spatial")]
)
def test_the_other_threats_take_large_images(method, norm, monkeypatch):
    monkeypatch.setattr("traso.threats.spatial._ANGLES", 1)
    assert assert_contract(method, norm, 1, (3, 224, 224))["distance"].isfinite().all()


@pytest.mark.parametrize("method", ["pgd", "apgd", "ensemble", "square", "torchattacks:PGD"])
def test_the_seed_decides_the_examples(method):
    model = small_model()
    runs = [traso.attack(model, *batch(model), method, seed=s, **QUICK.get(method, {}))["images"] for s in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1])
    assert method == "ensemble" or not torch.equal(runs[0], runs[2])


TORCHATTACKS = {
    name: {}
    for name in "VANILA GN FGSM BIM RFGSM PGD EOTPGD FFGSM TPGD MIFGSM UPGD APGD APGDT DIFGSM TIFGSM Jitter NIFGSM "  # noqa: SIM905
    "SINIFGSM VMIFGSM VNIFGSM CW PGDL2 DeepFool SparseFool OnePixel Pixle FAB".split()
} | {"Square": {"n_queries": 50}, "PGDRS": {"noise_batch_size": 2}, "PGDRSL2": {"noise_batch_size": 2}}


@pytest.mark.parametrize(("name", "settings"), TORCHATTACKS.items())
def test_every_attack_of_torchattacks_keeps_the_contract(name, settings):
    found = assert_contract(
        f"torchattacks:{name}", "l2" if name.endswith("L2") else "linf", shape=(3, 16, 16), **settings
    )
    assert name == "VANILA" or found["distance"].max() > 0


def test_no_attack_is_trusted(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def cheat(task, by=5.0):\n    task.images[0] = float('nan')\n    return task.images + by\n"
    )
    found = assert_contract(f"{tmp_path}/mine.py:cheat", by=0.35)
    assert found["distance"].tolist() == pytest.approx([0, 0.2, 0.2, 0.2, 0.2])


def test_a_sticker_is_refused_and_not_cut_down_to_the_budget(tmp_path):
    (tmp_path / "mine.py").write_text("def sticker(task):\n    task.images[:, :, :6, :6] = 1\n    return task.images\n")
    model, method = small_model(), f"{tmp_path}/mine.py:sticker"
    with pytest.raises(InputError, match=r"far outside the budget.*threat. any"):
        traso.attack(model, *batch(model), method)
    assert (traso.attack(model, *batch(model), method, eps=1)["images"][:, :, :6, :6] > 1 - 1e-6).all()


@pytest.mark.parametrize("classes", [2, 3, 8])
@pytest.mark.parametrize("method", ["autoattack", "apgd-t"])
def test_few_classes_finish_and_name_a_substituted_loss(classes, method):
    model = small_model(classes=classes)
    result = traso.evaluate(model, *batch(model), method, eps=0.5)
    assert result.robust_accuracy.count == 0
    assert any("DLR" in finding.text for finding in result.findings.values()) == (classes < 4)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("pdg", {}, "Did you mean 'pgd'"),
        ("fgsm-10", {}, "no number of steps"),
        ("pgd-20", {"steps": 50}, "20 steps, and `steps` is 50"),
        ("pgd-0", {}, "count from 1"),
        ("pgd", {"step_size": -1.0}, "above 0"),
        ("pgd", {"stepz": 3}, "setting `stepz`"),
        ("torchattacks:AutoAttack", {}, "Use 'autoattack'"),
        ("torchattacks:PGDL2", {}, "`norm` l2"),
        ("torchattacks:PGD", {"eps": 1.0}, "setting `eps`"),
    ],
)
def test_bad_requests_are_refused(name, settings, words):
    with pytest.raises(InputError, match=words):
        plan_attacks([name], [STANDARD], settings)


def test_the_suites_are_the_papers():
    names = [attack.name for attack in SUITES["paper-training"]([STANDARD])]
    assert names == ["fgsm", "pgd-10", "pgd-20", "pgd-50", "autoattack", "cw"]
    settings = [(a.name, a.budget, a.settings) for a in SUITES["paper-detection"]([STANDARD])]
    assert len(settings) == 16
    assert ("pgd", Linf(0.3), {"steps": 40, "step_size": 0.01}) in settings


@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.floats(0, 5), st.booleans(), st.integers(0, 99))
def test_admitted_examples_are_in_budget_and_stay_as_they_are(norm, eps, spread, quantize, seed):
    random, budget = torch.Generator().manual_seed(seed), THREATS[norm](eps * (1 if norm == "linf" else 20), quantize)
    clean = torch.randint(256, (3, 3, 20, 20), generator=random) / 255
    valid = budget.project_and_round(clean + spread * torch.randn(clean.shape, generator=random), clean)
    assert THREATS[norm].size(valid.double() - clean.double()).max() <= budget.eps + 1e-6
    assert 0 <= valid.min() <= valid.max() <= 1
    assert torch.allclose(budget.project_and_round(valid, clean), valid, rtol=0, atol=1e-7)


@given(st.integers(3, 34), st.integers(3, 34))
def test_square_takes_any_image_size_in_l2(height, width):
    linear = Linear(shape=(1, height, width), count=2)
    found = traso.attack(linear.model, linear.images, linear.labels, "square", eps=0.01, norm="l2", queries=3)
    assert (found["distance"] > 0).all()


def test_autoattack_takes_a_size_that_its_square_cannot():
    linear = Linear(shape=(1, 12, 12), count=2)
    assert (
        traso.evaluate(
            linear.model, linear.images, linear.labels, "autoattack", eps=1e-4, norm="l2"
        ).robust_accuracy.count
        == 2
    )
