"""TorchScript and torch.export programs, against the modules that they were made from."""

import pytest
import torch
from torch import nn
from torch.jit import _script, _serialization, _trace

import traso
from traso import InputError
from traso.data.images import Images
from traso.runtime import Runtime
from traso.seeds import seeded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
IMAGES = torch.rand(7, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Tokens(nn.Module):
    """Has a class token, and reshapes by the size of its batch."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Linear(40, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.norm.running_mean.normal_()

    def forward(self, x):
        count = x.shape[0]
        x = self.norm(self.embed(x)).relu().reshape(count, 8, 4).transpose(1, 2)
        x = torch.cat([self.token.expand(count, -1, -1), x], 1).reshape(count * 5, 8)
        return self.head(x.softmax(1).reshape(count, -1))


class TimeFirst(Tokens):
    def forward(self, x):
        count = x.shape[0]
        x = self.embed(x).flatten(2).permute(2, 0, 1).reshape(4 * count, 8).cumsum(1).reshape(4, count, 8)
        return self.head(torch.cat([x, x[:1]]).transpose(0, 1).flatten(1))


class Branching(Tokens):
    def forward(self, x):
        z = self.head(self.embed(x).flatten(1).repeat(1, 2)[:, :40])
        return z if bool(x.max() <= 1) else -z


def exported(batch):
    shapes = None if batch else ({0: torch.export.Dim.DYNAMIC},)
    return lambda net, path: torch.export.save(
        torch.export.export(net, (IMAGES[: batch or 2],), dynamic_shapes=shapes), path
    )


SAVE = {
    "traced.pt": lambda net, path: _serialization.save(_trace.trace(net, IMAGES[:1]), path),
    "scripted.pt": lambda net, path: _serialization.save(_script.script(net), path),
    "free.pt2": exported(None),
    "one.pt2": exported(1),
    "three.pt2": exported(3),
    "decomposed.pt2": lambda net, path: torch.export.save(
        torch.export.export(net, (IMAGES[:2],)).run_decompositions(), path
    ),
}


def saved(kind, name, folder, *, training=False):
    with seeded(0):
        network = kind().train(training)
    SAVE[name](network, folder / name)
    return network, traso.load_model(folder / name)


@pytest.mark.parametrize("name", SAVE)
def test_a_program_gives_the_modules_examples_in_whole_batches_with_its_layers(name, tmp_path):
    network, model = saved(Tokens, name, tmp_path)
    own, expected = (traso.attack(each, IMAGES, None, "pgd-3", eps=0.1)["images"] for each in (model, network))
    assert (own != expected).float().mean() < 0.01
    runtime = Runtime(model, Images.of(IMAGES))
    assert runtime.batch_size > 7
    assert runtime.torch_model.exact.tuning.folds == {"model.network.norm": "model.network.embed"}
    assert model.network.state_dict().keys() == network.state_dict().keys()


@pytest.mark.parametrize(
    ("kind", "name"), [(TimeFirst, "one.pt2"), (TimeFirst, "three.pt2"), (Branching, "scripted.pt")]
)
def test_a_program_that_cannot_be_rewritten_still_answers_rightly(kind, name, tmp_path):
    network, model = saved(kind, name, tmp_path)
    assert torch.allclose(Runtime(model, Images.of(IMAGES)).logits(IMAGES), network(IMAGES), atol=1e-5)


def test_programs_are_taken_as_objects_and_left_as_they_are():
    program = torch.export.export(network := Tokens().eval(), (IMAGES[:1],))
    labels, before = network(IMAGES).argmax(1), network.embed.weight.clone()
    for model in (program, program.module(), _script.script(network)):
        assert traso.evaluate(model, IMAGES, labels, "fgsm", eps=0).robust_accuracy.count == 7
    assert torch.equal(network.embed.weight, before)


@pytest.mark.parametrize("name", ["one.pt2", "traced.pt"])
def test_a_program_from_training_mode_is_refused(name, tmp_path):
    with pytest.raises(InputError, match="training mode"):
        saved(Tokens, name, tmp_path, training=True)


def test_an_exported_dict_keeps_its_keys():
    (network := Tokens().eval()).register_forward_hook(lambda _, __, z: {"other": -z, "logits": z})
    program = torch.export.export(network, (IMAGES,))
    assert traso.evaluate(program, IMAGES, network(IMAGES)["logits"].argmax(1), "none").clean_accuracy.count == 7


@pytest.mark.parametrize(
    ("name", "other", "words"),
    [("traced.pt", "net.safetensors", "TorchScript.*any code"), ("one.pt2", "net.onnx", "export")],
)
def test_a_mislabelled_or_cut_program_is_called_what_it_is(name, other, words, tmp_path):
    saved(Tokens, name, tmp_path)
    (tmp_path / other).write_bytes(content := (tmp_path / name).read_bytes())
    with pytest.raises(InputError, match=words):
        traso.load_model(tmp_path / other)
    (tmp_path / name).write_bytes(content[:-100])
    with pytest.raises(InputError, match="cut off"):
        traso.load_model(tmp_path / name)
