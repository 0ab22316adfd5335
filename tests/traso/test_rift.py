import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from traso.data.images import Images
from traso.runtime import Runtime
from traso.threats import Linf
from traso.training.fresh import fresh_model
from traso.training.methods import make_recipe
from traso.training.rift import Rift, criticalities
from traso.training.validation import training_images, validate


def test_criticality_is_the_highest_loss_within_a_tenth_of_the_weights():
    # With one image x, the worst change of size r closes the margin by √2 r |x|.
    image, layer = torch.tensor([0.6, 0.8]), nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0], [0, 0]])
    images = Images.of(image.view(1, 1, 1, 2).repeat(2, 1, 1, 1), torch.zeros(2, dtype=torch.long))
    found = criticalities(Runtime(nn.Sequential(nn.Flatten(), layer), images), images, Linf(0.1))
    worst, before = F.softplus(-torch.tensor([0.5 - 2**0.5 * 0.1 * (0.5**2 + 0.8**2) ** 0.5, 0.5]))
    assert found == pytest.approx({"1": float(worst - before)}, rel=0.1)


def test_one_layer_changes_and_robustness_is_kept(digits, digits_model):
    recipe = make_recipe("rift", fine_tuning=True, budget=Linf(0.05), epochs=2, augment=False)
    images, validation = training_images(digits_model, digits)
    rift = Rift(digits_model, images, validation, recipe)
    assert [figures["epoch"] for figures in rift] == [1, 2]
    tuned = rift.state_dict()["tuning"]["learner"]["result"]
    changed = {key for key, value in digits_model.named_parameters() if not torch.equal(value, tuned[f"model.{key}"])}
    assert {key.rpartition(".")[0] for key in changed} == {rift.layer}
    before, after = (
        validate(Runtime(digits_model, validation), validation, recipe.budget),
        rift.checkpoints["sum"].scores,
    )
    assert after["val/clean_accuracy"] >= before["val/clean_accuracy"]
    assert after["val/robust_accuracy"] >= before["val/robust_accuracy"] - 0.005


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_it_resumes_in_either_stage(digits, stop):
    model, _ = fresh_model("small-cnn", digits, None, seed=0)
    recipe = make_recipe("rift", budget=Linf(0.1), epochs=2)
    whole, resumed, saved = (*(Rift(model, *training_images(model, digits), recipe) for _ in range(2)), io.BytesIO())
    for figures in whole:
        if figures["epoch"] == stop:
            torch.save(whole.state_dict(), saved)
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    list(resumed)
    assert resumed.history == whole.history
    assert all(map(torch.equal, *(run.checkpoints["sum"].weights.values() for run in (whole, resumed)), strict=True))
