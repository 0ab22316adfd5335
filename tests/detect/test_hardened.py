"""The dual threshold where the model withstands attacks, and the attack that knows it."""

import pytest
import torch

import traso
from tests.detecting import calibrated, parts_of
from tests.models import Linear, task_for
from traso.data.images import Images
from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors import selection
from traso.detect.detectors.budget_examples import budget_examples
from traso.detect.detectors.fused import Fused
from traso.detect.detectors.fused_signals import DITHER, WHITENED
from traso.detect.evaluation import adaptive
from traso.detect.transforms.noise import uniform_from
from traso.detect.transforms.table import Transform
from traso.runtime import Runtime
from traso.seeds import generator
from traso.threats import SLACK, Linf


@pytest.fixture(scope="module")
def runtime(digits_model, digits_test):
    return Runtime(digits_model, digits_test)


def test_examples_are_within_the_budget_only_where_the_model_holds(runtime, digits_test):
    mild, harsh = (Fitting(runtime, lambda: parts_of(digits_test).fit, budget=Linf(e)) for e in (0.1, 0.5))
    families = budget_examples(mild)
    assert list(families) == ["own pgd-20", "own fgsm", "own ensemble"]
    assert all((own.images - mild.images[own.sources]).abs().max() <= 0.1 + SLACK for own in families.values())
    assert budget_examples(harsh) is None


@pytest.mark.parametrize(
    ("is_hardened", "passes", "expected"), [(1, None, [DITHER, WHITENED]), (1, 2, [WHITENED]), (0, 2, [WHITENED])]
)
def test_fused_spends_two_of_its_passes_on_dither_for_a_hardened_model(
    is_hardened, passes, expected, runtime, digits_test
):
    fitting = Fitting(runtime, lambda: parts_of(digits_test).fit)
    assert Fused(passes)._suitable_transforms(fitting, is_hardened=is_hardened) == expected


def test_a_transformation_is_joined_only_if_it_adds_to_the_first():
    clean, examples = torch.randn(2, 2, 2000, dtype=torch.float64, generator=generator(0))

    def choice(spec, draws, shift):
        distances = [clean[draws].exp(), (examples[draws] + shift).exp()]
        return selection.Choice.of((Transform.parse(spec),), distances, [0.0])

    (joined,) = selection._joined([choice("flip", 0, 1.5), choice("scale", 0, 1.4), choice("shear", 1, 1.3)], [0.0])
    # Their mean is shifted by 1.4 and has half the variance, and the threshold is at 1.645 deviations.
    assert (str(joined), joined.tpr) == ("flip:horizontal+shear:horizontal:0.3", pytest.approx(0.63, abs=0.04))


def test_the_score_of_a_few_is_the_geometric_mean_of_theirs(runtime, digits_test):
    flip, shift, both = (
        calibrated(runtime, digits_test, transform=spec).scores for spec in ("flip", "translate", "flip+translate")
    )
    assert torch.allclose(both, (flip * shift).sqrt())


def test_dither_is_no_candidate_where_only_rounding_would_move_the_logits(runtime, digits_test):
    linear, dither = Linear(), Transform.parse("dither")
    images = Images.of(linear.images, linear.labels)
    assert not selection.moves_logits(Fitting(Runtime(linear.model, images), lambda: images), dither)
    assert selection.moves_logits(Fitting(runtime, lambda: digits_test), dither)


def test_variants_alone_get_past_a_score_that_follows_from_a_hash(digits_model, digits_test, monkeypatch):
    monkeypatch.setattr(adaptive, "STAGES", ())
    guard = traso.calibrate(
        digits_model, digits_test.read(), method=lambda view: uniform_from(view.images)[:, 0, 0, 0], fpr=0.7
    )
    task = task_for(digits_model, digits_test[:24].read(), digits_test.labels[:24], Linf(0.3, quantize=True))
    examples = task.project_and_round(adaptive.adaptive(guard.detector, task))
    assert (task.is_fooled_by(examples) & ~guard(examples).flagged).all()
