"""ONNX files, against a linear model's closed form and against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

import traso
from tests.models import Linear
from tests.onnx_graphs import graph_of, linear_graph
from traso import InputError
from traso.data.images import Images
from traso.models.examination import examine
from traso.models.formats.onnx_export import as_onnx
from traso.models.formats.onnx_files import Session
from traso.runtime import Runtime

LINEAR = Linear(count=12)
EPS = LINEAR.middle_budget("linf")


@pytest.fixture
def load(tmp_path):
    def loaded(graph, **how):
        onnx.save(graph, tmp_path / "net.onnx", **how)
        return traso.load_model(tmp_path / "net.onnx")

    return loaded


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("batch", ["N", 1, 5])
def test_robust_accuracy_is_the_closed_forms_in_any_layout_and_batch(load, batch, channels_last):
    model = load(linear_graph(LINEAR, batch, channels_last=channels_last))
    result = traso.evaluate(model, LINEAR.images, LINEAR.labels, "apgd-t-10", eps=EPS)
    assert model.card.input_size == (3, 6, 6)
    assert torch.equal(result.robust(result.budget), LINEAR.radius("linf") > EPS)
    assert Runtime(model, Images.of(LINEAR.images)).batch_size > 12


STEP = LINEAR.weight.abs().max().numpy() / 127
WEIGHTS = {"half": np.float32(0.5), "step": STEP, "bytes": (LINEAR.weight.T / STEP).round().char().numpy()}
WEIGHTS |= {"level": np.float32(1 / 255), "zero": np.int8(0), "halves": LINEAR.weight.T.half().numpy()}
ROUNDING = {
    "static": [
        ("QuantizeLinear", "flat level zero", "q", {}),
        ("DequantizeLinear", "q level zero", "rounded", {}),
        ("DequantizeLinear", "bytes step zero", "w", {}),
        ("MatMul", "rounded w", "scores", {}),
    ],
    "dynamic": [
        ("DynamicQuantizeLinear", "flat", "q scale offset", {}),
        ("MatMulInteger", "q bytes offset zero", "sums", {}),
        ("Cast", "sums", "floats", {"to": TensorProto.FLOAT}),
        ("Mul", "scale step", "both", {}),
        ("Mul", "floats both", "scores", {}),
    ],
    # Out of order, as onnxruntime's converter leaves them.
    "half": [
        ("MatMul", "cast halves", "z", {}),
        ("Cast", "z", "scores", {"to": TensorProto.FLOAT}),
        ("Cast", "flat", "cast", {"to": TensorProto.FLOAT16}),
    ],
}


@pytest.mark.parametrize("kind", ROUNDING)
def test_a_graph_that_rounds_has_the_gradients_of_floats_and_each_verdict_is_an_images_own(load, kind):
    nodes = [("Sub", "x half", "centred", {}), ("Flatten", "centred", "flat", {}), *ROUNDING[kind]]
    model, images = load(graph_of(nodes, WEIGHTS, ["N", 3, 6, 6])), LINEAR.images
    runtime = Runtime(model, Images.of(images))
    _, gradient = runtime.gradient(images, lambda logits, rows: logits[:, 0], exact=True)
    assert torch.allclose(gradient.flatten(1), LINEAR.weight[0], atol=float(STEP))
    assert torch.equal(runtime.logits(images)[:1], runtime.logits(images[:1]))


def test_other_outputs_and_free_sides_cost_no_gradients(load):
    end = [("TopK", "z two", "best places", {}), ("Softmax", "z", "scores", {})]
    graph = linear_graph(LINEAR, end=end, outputs=("places", "centred", "scores"))
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2]), "two"))
    for batch in (1, -1):
        graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = batch
        assert Runtime(load(graph), Images.of(LINEAR.images)).model.access == "gradients"
    # At 32 pixels, which is tried first, this gives many rows for each image.
    nodes = [("Reshape", "x rows", "flat", {}), ("MatMul", "flat w", "scores", {})]
    weights = {"rows": np.array([-1, 64]), "w": torch.randn(64, 4).numpy()}
    assert load(graph_of(nodes, weights, ["N", 1, "H", "W"])).network.original


def test_a_conversion_is_written_as_onnx_again(load):
    model = load(linear_graph(LINEAR))
    content, difference = as_onnx(examine(model, Images.of(LINEAR.images)), model.card, LINEAR.images)
    assert (difference < 1e-4, Session(content).input.batch) == (True, None)


def test_a_graph_that_takes_bytes_has_gradients(load):
    model = load(linear_graph(LINEAR, in_bytes=True, channels_last=True))
    images = (LINEAR.images * 255).round() / 255
    assert torch.allclose(model(images)["scores"], (images.flatten(1) - 0.5) @ LINEAR.weight.T, atol=1e-4)
    assert traso.attack(model, images, LINEAR.labels, "pgd", eps=0.3)["success"].all()


def test_verdicts_are_onnxruntimes_until_the_weights_change(load, tmp_path):
    model, images = load(linear_graph(LINEAR)), LINEAR.images
    (expected,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": images.numpy()})
    runtime = Runtime(model, Images.of(images))
    before = runtime.torch_model.passes["forward"]
    assert torch.equal(runtime.logits(images), torch.from_numpy(expected))
    assert runtime.torch_model.passes["forward"] == before
    trained = traso.train(model, images.repeat(9, 1, 1, 1).roll(1, 0) * torch.rand(108, 1, 1, 1), torch.arange(108) % 4,
                          method="standard", epochs=1, eps=0).model  # fmt: skip
    assert torch.allclose(Runtime(trained, Images.of(images)).logits(images), trained(images)["scores"], atol=1e-4)
    assert not torch.allclose(trained(images)["scores"], model(images)["scores"], atol=1e-4)


def test_an_operator_that_cannot_be_converted_is_named_and_leaves_queries(load, caplog):
    end = [("Gelu", "z", "scores", {"domain": "com.microsoft"})]
    model = load(linear_graph(LINEAR, end=end, domains=["com.microsoft"]))
    assert "com.microsoft.Gelu" in caplog.text
    result = traso.evaluate(model, LINEAR.images, LINEAR.labels, eps=EPS, queries=50)
    assert (list(result.columns), result.clean_accuracy.count, result.reliable) == (["square"], 12, False)
    with pytest.raises(InputError, match="no gradients"):
        traso.evaluate(model, LINEAR.images, LINEAR.labels, "pgd")


@pytest.mark.parametrize(("fault", "words"), [(torch.sin, "Tanh answers otherwise"), (None, "Tanh cannot be")])
def test_a_wrong_conversion_is_found_and_not_used(load, monkeypatch, caplog, fault, words):
    def tanh(z):
        return fault(z)

    monkeypatch.setattr(torch, "tanh", tanh)
    model = load(linear_graph(LINEAR, end=[("Tanh", "z", "t", {}), ("Identity", "t", "scores", {})]))
    assert words in caplog.text
    assert torch.equal(model(LINEAR.images)["scores"].argmax(1), LINEAR.labels)


def test_a_graph_that_gives_labels_has_its_clean_accuracy(load):
    model = load(linear_graph(LINEAR, end=[("ArgMax", "z", "scores", {"axis": 1})]))
    assert traso.evaluate(model, LINEAR.images, LINEAR.labels).clean_accuracy.count == 12


def test_weights_beside_the_file_are_read_but_a_stored_graph_names_no_file(load, tmp_path):
    model = load(linear_graph(LINEAR), save_as_external_data=True, location="net.data", size_threshold=100)
    (tmp_path / "net.data").unlink()
    assert torch.equal(model(LINEAR.images)["scores"].argmax(1), LINEAR.labels)
    with pytest.raises(InputError, match="another file"):
        traso.load_model(tmp_path / "net.onnx")
    with pytest.raises(InputError, match="names other files"):
        Session((tmp_path / "net.onnx").read_bytes())


def test_a_file_that_is_cut_anywhere_is_called_so(tmp_path):
    content = linear_graph(LINEAR).SerializeToString()
    for length in range(3, len(content) - 1, 7):
        (tmp_path / "net.onnx").write_bytes(content[:length])
        with pytest.raises(InputError, match="cut off"):
            traso.load_model(tmp_path / "net.onnx")
