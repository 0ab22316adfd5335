"""Every step in Python, with no store."""

import copy
import csv
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import traso
from tests.pictures import save_digits
from traso.models.builtin import small_cnn
from traso.threats import L2


@pytest.fixture(scope="module")
def data(digits_test):
    return digits_test.read(), digits_test.labels


@pytest.fixture(scope="module")
def guard(digits_model, data):
    return traso.calibrate(nn.Sequential(digits_model), data[0], transform="bit-depth:3", fpr=0.1)


def test_a_loader_a_dataset_and_tensors_give_the_same(digits_model, data):
    images, labels = (each[:150] for each in data)
    expected, dataset = (
        traso.evaluate(digits_model, images, labels, "pgd", eps=0.1).metrics(),
        TensorDataset(images, labels),
    )
    rows = [{"pixel_values": image, "label": label} for image, label in dataset]
    for source in (dataset, DataLoader(dataset, 7), iter(DataLoader(rows, 149))):
        assert traso.evaluate(digits_model, source, attacks="pgd", eps="0.1").metrics() == expected


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda x, y: DataLoader(TensorDataset((x - 0.3) / 0.4, y), 8), "--mean"),
        (lambda x, y: DataLoader(TensorDataset(x), 8), "needs labels"),
        (lambda x, y: [(x, y), (x[:, :, :4], y)], "one shape"),
        (lambda x, y: [], "Cannot read"),
        (lambda x, y: "photos/", "Expected"),
    ],
)
def test_a_bad_loader_is_refused(digits_model, data, source, words):
    with pytest.raises(traso.InputError, match=words):
        traso.evaluate(digits_model, source(*data))


def test_a_network_that_wants_normalised_images(digits_model, data):
    model = traso.classifier(digits_model.network, mean=digits_model.card.mean, std=digits_model.card.std[0])
    assert torch.equal(model(data[0]), digits_model(data[0]))


def test_without_labels_the_attack_is_on_the_model_s_answers(digits_model, data):
    found = traso.attack(digits_model, data[0][:50], eps=0.3)
    assert torch.equal(found["labels"], digits_model(data[0][:50]).argmax(1))
    assert found["success"].all()


def test_training_gives_a_harder_copy_of_the_same_class(digits_model, data):
    torch.manual_seed(0)
    model, (images, labels) = small_cnn(in_chans=1), data
    before = copy.deepcopy(model.state_dict())
    loader = DataLoader(TensorDataset(images[:700], labels[:700]), 100)
    trained = traso.train(model, loader, eps=0.1, epochs=14, batch_size=32, lr=0.05, augment=False)
    assert (type(trained.model), len(trained.history), model.training) == (nn.Sequential, 14, True)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    hard, plain = (traso.evaluate(m, images[700:], labels[700:], "pgd", eps=0.1) for m in (trained.model, digits_model))
    assert hard.robust_accuracy.value > plain.robust_accuracy.value + 0.1
    with pytest.raises(traso.InputError, match="Did you mean 'epochs'"):
        traso.train(model, loader, epoch=1)


def test_a_found_strategy_keeps_its_budget_or_is_scaled_to_another(digits_model, digits_test):
    data = digits_test[:200].read(), digits_test.labels[:200]
    best = traso.optimize_strategy(digits_model, *data, eps=0.5, norm="l2", population=2, probe_size=8).best
    own, halved = (
        traso.train(digits_model, *data, epochs=1, strategy=best, eps=eps, fine_tune=False) for eps in (None, 0.25)
    )
    assert own.model.card.budget == L2(0.5)
    assert (own.history[0]["strategy/eps"], halved.history[0]["strategy/eps"]) == (best.eps, best.eps / 2)
    with pytest.raises(traso.InputError, match="found for L2"):
        traso.train(digits_model, *data, epochs=1, strategy=best, eps=8 / 255, norm="linf")


@pytest.mark.parametrize("method", ["dual", "fused", "mahalanobis"])
def test_a_guard_s_verdicts_are_those_of_detect(cli, chain, digits_test, tmp_path, method):
    paths = save_digits(digits_test[:300], tmp_path / "uploads", side=9)
    options = ("--max-passes", 2, "--fit-attacks", "fgsm", "--no-variation") if method == "fused" else ()
    detector = cli("calibrate", "--method", method, *options, "--fpr", 0.2, after=chain["attack"]).output
    cli("detect", "--detector", detector, "--images", "uploads", "--csv", "verdicts.csv")
    with Path("verdicts.csv").open(encoding="utf-8") as file:
        expected = [(int(row["prediction"]), row["verdict"]) for row in csv.DictReader(file)]
    guard = traso.load_guard(detector)
    singly = [guard(path.read_bytes()) for path in paths[:40]]
    for answers in (guard(paths), guard([Image.open(io.BytesIO(path.read_bytes())) for path in paths])):
        assert list(zip(answers.prediction.tolist(), answers.verdict, strict=True)) == expected
    assert [(int(answer.prediction), *answer.verdict) for answer in singly] == expected[:40]


def test_a_guard_keeps_its_promise_in_a_server_s_ways(guard, data):
    expected = guard(data[0])
    assert 0 < expected.flagged.double().mean() <= guard.fpr_bound <= 0.1
    assert torch.equal(guard(DataLoader(TensorDataset(*data), 50)).flagged, expected.flagged)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(copy.deepcopy(guard).train()(data[0].clone()).flagged, expected.flagged)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.cat([a.flagged for a in pool.map(guard, data[0].split(99))]), expected.flagged)
    assert torch.equal(pickle.loads(pickle.dumps(guard))(data[0]).flagged, expected.flagged)


def test_a_guard_refuses_what_would_void_its_promise(guard, data):
    other = {key: value + 1 for key, value in guard.state_dict().items()}
    for misuse, words in (
        (lambda: guard(torch.rand(1, 1, 9, 9)), "calibrated on"),
        (lambda: guard(data[0] * 2 - 1), "raw"),
        (lambda: guard(data[0] * torch.nan), "NaN"),
        (lambda: guard([b"no image"]), "Cannot read"),
        (lambda: guard.load_state_dict(other), "own weights"),
        (lambda: copy.deepcopy(guard).half()(data[0]), "float32"),
    ):
        with pytest.raises(traso.InputError, match=words):
            misuse()
    answers = traso.Guard(guard.model, guard.detector, on_error="skip")([b"no image", Image.new("L", (9, 9))])
    assert (answers.verdict[0], bool(answers.flagged[0]), answers.error[1]) == ("error", True, "")


def test_examples_are_saved_as_plain_arrays_and_errors_name_the_argument(digits_model, data, tmp_path, cli, chain):
    examples = traso.attack(digits_model, data[0][:4], data[1][:4], "fgsm")
    torch.save(examples, tmp_path / "examples.pt")
    assert torch.equal(torch.load(tmp_path / "examples.pt")["images"], examples["images"])
    with pytest.raises(traso.InputError, match="`max_passes` must be"):
        traso.calibrate(digits_model, *data, method="fused", max_passes=0)
    assert cli("calibrate", "--method", "fused", "--max-passes", 0, after=chain["train"]).refused(
        "--max-passes must be"
    )
    assert all(hasattr(traso, name) for name in traso.__all__)


def test_classes_serve_as_attacks_and_losses_and_a_function_as_a_detector(digits_model, data):
    class Brighter:
        def __init__(self, share=1.0):
            self.share = share

        def __call__(self, task):
            return task.images + self.share * task.budget.eps

    class Scaled:
        def __call__(self, batch):
            return batch.cross_entropy(batch.model(batch.examples))

    examples = traso.attack(digits_model, *data, Brighter, eps=0.1, share=0.5)
    assert torch.allclose(examples["distance"], torch.tensor(0.05))
    assert traso.evaluate(digits_model, *data, [], adversarial=copy.deepcopy(examples)).budget.eps == 0.1
    with pytest.raises(traso.InputError, match="two threats"):
        traso.evaluate(
            digits_model, *data, adversarial=[examples, traso.attack(digits_model, *data, "fgsm", norm="l2")]
        )
    how = {"method": "pgd-at", "epochs": 1, "steps": 1, "step_size": "2/255"}
    own, plain = (traso.train(digits_model, data[0][:60], data[1][:60], loss=loss, **how) for loss in (Scaled, "ce"))
    assert own.history == plain.history
    guard = traso.calibrate(digits_model, data[0], method=lambda view: view.images.cpu().mean((1, 2, 3)), fpr=0.1)
    assert torch.allclose(guard(data[0]).distance.float(), data[0].mean((1, 2, 3)))
