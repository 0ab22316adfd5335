"""How a model's output is read, whether an image's answer is its own, and whether a copy is one."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.transforms import Compose, RandomApply

import traso
from tests.models import Linear, Wrapped, robust_by_closed_form
from traso import InputError, RuntimeOptions
from traso.data.images import Images
from traso.detect.calibration.calibrator import calibrate
from traso.detect.detector import Fitted
from traso.detect.detectors.dual import Dual
from traso.detect.detectors.methods import DetectionMethod
from traso.models.copying import copy_model
from traso.models.examination import Examination, examine
from traso.models.outputs import Reading
from traso.models.probe import probe_images
from traso.runtime import Runtime

LINEAR = Linear(classes=4, count=40)
EPS = LINEAR.middle_budget("linf")
ROBUST = int(robust_by_closed_form(LINEAR.model[1], LINEAR.images, LINEAR.labels, EPS).sum())


def reading(model, **how):
    return examine(model, Images.of(LINEAR.images), **how).reading


def seeded_noise(x):
    return x + 0.02 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("after", "scale"),
    [
        (lambda z: z, "logits"),
        (lambda z: 0.5 + z / 100, "logits"),
        (lambda z: z.log_softmax(1), "logits"),
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: z.softmax(1).bfloat16(), "probabilities"),
        (torch.sigmoid, "sigmoids"),
        # These sum to 1 wherever one class leads clearly.
        (lambda z: (30 * (z - z.amax(1, keepdim=True)) + 15).sigmoid(), "sigmoids"),
    ],
)
def test_the_scale_is_the_same_in_any_order(after, scale):
    orders = (LINEAR.images, LINEAR.images.flip(0), LINEAR.images[:1])
    found = {examine(Wrapped(LINEAR.model, after=after), Images.of(images)).reading.scale for images in orders}
    assert found == {scale}


def test_sigmoids_are_read_as_the_logits_that_they_came_from():
    logits = examine(Wrapped(LINEAR.model, after=torch.sigmoid), Images.of(LINEAR.images))(LINEAR.images)
    assert torch.allclose(logits, LINEAR.logits, atol=1e-5)


def test_a_guard_on_a_sigmoid_head_keeps_its_bound_in_any_order(digits_model, digits_test):
    model = Wrapped(digits_model, after=lambda z: (4 * (z - z.amax(1, keepdim=True)) + 10).sigmoid())
    images = digits_test.read()
    guard = traso.calibrate(model, images, fpr=0.1, transform="translate:1")
    by_sum = (model(images).sum(1) - 1).abs().argsort()
    flagged = [copy.deepcopy(guard)(images[order]).flagged[order.argsort()] for order in (by_sum, by_sum.flip(0))]
    assert torch.equal(*flagged)
    assert flagged[0].double().mean() <= 0.1


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z.repeat(1, 3), z),
        lambda z: (z[:, :2], z, z.sum(1)),
        lambda z: {"embedding": z.repeat(1, 2), "scores": z},
        lambda z: (z.argmax(1), z[:, :, None, None].expand(-1, -1, 2, 2), z),
        lambda z: z[:, None],
        lambda z: ((z.softmax(1), z), None),
        lambda z: {"extra": [z.flip(1)], "answer": {"logits": z}},
    ],
)
def test_the_scores_are_the_part_as_wide_as_the_classes(after):
    result = traso.evaluate(Wrapped(LINEAR.model, after=after), LINEAR.images, LINEAR.labels, eps=EPS)
    assert (result.clean_accuracy.count, result.robust_accuracy.count) == (40, ROBUST)


def test_without_labels_the_part_must_be_named_unless_the_last_layer_tells():
    assert reading(Wrapped(LINEAR.model, after=lambda z: (z.new_ones(len(z), 108).cumsum(1), z))).part == 1
    model = Wrapped(LINEAR.model, after=lambda z: (z.repeat(1, 3), z))
    with pytest.raises(InputError, match=r"0 is 12 wide, 1 is 4 wide.*classifier\(model, output=PART\)"):
        traso.attack(model, LINEAR.images)
    assert torch.equal(traso.attack(traso.classifier(model, output=1), LINEAR.images)["labels"], LINEAR.labels)
    with pytest.raises(InputError, match="Unknown part"):
        reading(traso.classifier(model, output=2))


@pytest.mark.parametrize("other", [lambda z: z[:, :1].abs(), lambda z: -z[:, :2], lambda z: -z.repeat(1, 8)])
def test_labels_of_a_few_classes_do_not_choose_a_narrower_part(other):
    rows = LINEAR.labels < 2
    result = traso.evaluate(
        Wrapped(LINEAR.model, after=lambda z: (z, other(z))), LINEAR.images[rows], LINEAR.labels[rows], []
    )
    assert result.clean_accuracy.value == 1


def test_of_two_heads_that_could_both_be_right_one_must_be_named():
    heads = Wrapped(LINEAR.model, after=lambda z: {"aux": z.abs() * (z == z.amax(1, keepdim=True)), "out": z})
    with pytest.raises(InputError, match="aux is 4 wide, out is 4 wide"):
        traso.evaluate(heads, LINEAR.images, LINEAR.labels)
    named = traso.classifier(heads, output="out")
    assert traso.evaluate(named, LINEAR.images, LINEAR.labels, eps=EPS).robust_accuracy.count == ROBUST


@pytest.mark.parametrize(
    "ending",
    [
        lambda z, training: z if training else z.softmax(1),
        lambda z, training: (z.repeat(1, 2), z) if training else z,
        lambda z, training: z if training else (z.repeat(1, 2), z),
    ],
)
def test_a_model_that_returns_something_else_in_training_learns_the_same(ending):
    class Switching(nn.Sequential):
        def forward(self, images):
            self.saved = {"input": self[1](images.flatten(1))}
            return ending(super().forward(images), self.training)

        def train(self, mode=True):
            super().train(mode)

    how = {"method": "standard", "epochs": 2, "batch_size": 8, "augment": False, "checkpoint": "final", "eps": 0}
    plain, switching = (
        traso.train(model, LINEAR.images, LINEAR.labels, **how).model[1].weight
        for model in (LINEAR.model, Switching(*LINEAR.model))
    )
    assert torch.allclose(plain, switching, atol=1e-5)


def test_a_compiled_model_is_the_plain_one():
    model = nn.Sequential(torch.compile(LINEAR.model, backend="eager"))
    for compiled in (model, model[0]):
        assert traso.evaluate(compiled, LINEAR.images, LINEAR.labels, eps=EPS).robust_accuracy.count == ROBUST


def test_the_probe_notices_a_few_of_many_classes():
    many = Linear(classes=100)
    swapped = Wrapped(many.model, after=lambda z: z[:, [0, 2, 1, *range(3, 100)]])
    assert not Examination.of(many.model, Images.of(many.images)).holds_for(swapped)


def test_rows_that_are_not_one_an_image_are_refused():
    with pytest.raises(InputError, match="Expected scores of shape"):
        reading(nn.Sequential(Wrapped(nn.Linear(36, 4), before=lambda x: x.view(-1, 36))))


@pytest.mark.parametrize(
    "before",
    [
        lambda x: x - x.mean(0) / 5 + 0.1,
        lambda x: (x - x.min()) / (x.max() - x.min()),
        seeded_noise,
        lambda x: x.view(1, -1),
    ],
)
def test_an_answer_that_depends_on_the_batch_is_given_for_each_image_alone(before):
    model = Wrapped(LINEAR.model, before=before)
    alone = torch.cat([model(image) for image in LINEAR.images[:8].split(1)]).argmax(1)
    found = [
        traso.attack(model, LINEAR.images[:8], None, "fgsm", eps=EPS, options=RuntimeOptions(batch_size=size))
        for size in (8, 3)
    ]
    assert torch.equal(found[0]["labels"], alone)
    assert torch.equal(found[0]["images"], found[1]["images"])


@pytest.mark.parametrize("after", [lambda z: z.squeeze().log_softmax(1), lambda z: z.squeeze()])
def test_a_model_that_mishandles_a_batch_of_one(after):
    model, options = Wrapped(LINEAR.model, after=after), RuntimeOptions(batch_size=39)
    assert traso.evaluate(model, LINEAR.images, LINEAR.labels, eps=EPS, options=options).robust_accuracy.count == ROBUST


@pytest.mark.parametrize("squeezes", [False, True])
def test_a_guard_with_features_gives_an_image_alone_its_verdict(squeezes, digits_model, digits_test):
    how = {"after": lambda z: z.squeeze().log_softmax(1)} if squeezes else {"before": seeded_noise}
    images = digits_test.read()[:500]
    guard = traso.calibrate(Wrapped(digits_model, **how), images, method="mahalanobis", fpr=0.2)
    alone = torch.cat([guard(image).distance for image in images[:5].split(1)])
    assert torch.allclose(alone, guard(images[:5]).distance, rtol=1e-3)


def test_batch_statistics_that_need_two_images_are_refused():
    with pytest.raises(InputError, match="track_running_stats=True"):
        reading(nn.Sequential(LINEAR.model, nn.BatchNorm1d(4, track_running_stats=False)))
    assert reading(nn.Sequential(LINEAR.model, nn.BatchNorm1d(4, track_running_stats=True))).batches == "any"


class Remembering(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.model, self.rate = LINEAR.model, rate
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images):
        self.mean += self.rate * images.detach().mean()
        return self.model(images) + self.mean


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Remembering(0.5), "keeps state"),
        (Remembering(1e-5), "keeps state"),
        (Wrapped(LINEAR.model, before=lambda x: x + 0.01 * torch.randn_like(x)), "is random"),
        (Wrapped(LINEAR.model, before=RandomApply([lambda x: 1 - x], p=0.1)), "is random"),
        (LINEAR.model.state_dict(), "torch.nn.Module"),
    ],
)
def test_a_model_without_one_answer_is_refused_for_the_true_cause(model, words):
    with pytest.raises(InputError, match=words):
        traso.evaluate(model, LINEAR.images, LINEAR.labels)


class Closing(nn.Module):
    """Reaches its layers in each of the ways that deepcopy does not follow."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(64, 4)
        head = self.head.forward
        self.stem = Compose([lambda x: self.conv(x)])
        self.steps = {
            "rest": [lambda x, norm=self.norm: norm(x), partial(lambda f, x: f(x.flatten(1)), lambda x: head(x))]
        }

    def forward(self, x):
        x = self.stem(x)
        for step in self.steps["rest"]:
            x = step(x)
        return x


def test_a_model_that_holds_lambdas_is_trained_whole_and_left_as_it_was():
    model = Closing()
    before = copy.deepcopy(model.state_dict())
    trained = traso.train(model, LINEAR.images, LINEAR.labels, method="pgd-at", epochs=1, batch_size=8).model
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert not any(torch.equal(value, before[key]) for key, value in trained.named_parameters())
    assert all(weight.grad is None for weight in model.parameters())
    fresh = Closing().eval()
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(fresh(LINEAR.images), copy_model(trained)(LINEAR.images))


@pytest.mark.parametrize(("layer", "words"), [(nn.Conv2d(3, 3, 1), "only in part"), (nn.BatchNorm2d(3), "eval")])
def test_a_layer_outside_the_model_is_never_changed(layer, words):
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(InputError, match=words):
        traso.train(Wrapped(LINEAR.model, before=lambda x: layer(x)), LINEAR.images, LINEAR.labels, epochs=1)
    assert all(torch.equal(value, before[key]) for key, value in layer.state_dict().items())
    assert traso.train(nn.Sequential(layer, LINEAR.model), LINEAR.images, LINEAR.labels, epochs=1).history


def test_the_probe_is_fixed():
    images = probe_images((3, 5, 70))
    assert int((255 * images).round().sum()) == 539043
    assert (images.std((1, 2, 3)).diff() > 0).all()


@pytest.mark.parametrize(("gain", "holds"), [(1 + 1e-5, True), (1.02, False)])
def test_the_probe_tells_a_change_from_rounding(gain, holds):
    examination = Examination.of(LINEAR.model, Images.of(LINEAR.images))
    assert examination.holds_for(Wrapped(LINEAR.model, after=lambda z: gain * z)) == holds


def test_a_detector_refuses_another_model_and_takes_one_in_half_precision(digits_model, digits_test):
    images = digits_test.read()
    guard = traso.calibrate(copy_model(digits_model).half(), images, transform="translate:1")
    assert 0 < guard(images).flagged.double().mean() <= 0.05
    with pytest.raises(InputError, match="does not answer as it did"):
        traso.Guard(Wrapped(digits_model, before=lambda x: x * 0.9), guard.detector)(images)


@pytest.mark.parametrize("scale", ["logits", "probabilities"])
def test_a_detector_without_an_examination_reads_sigmoids_as_it_did(scale, digits_model, digits_test):
    model, images = Wrapped(digits_model, after=lambda z: (z - 3).sigmoid()), digits_test.read()
    runtime = Runtime(model, digits_test, reading=Reading(0, 10, scale))
    calibration = calibrate(runtime, Fitted(DetectionMethod("dual"), Dual("translate:1")), digits_test)
    guard = traso.Guard(model, replace(calibration.detector(), examination=None))
    assert torch.allclose(guard(images).distance, calibration.scores, rtol=1e-2, atol=1e-7)
    with pytest.raises(InputError, match="Calibrate it again"):
        traso.Guard(Wrapped(model, before=seeded_noise), guard.detector)(images)
