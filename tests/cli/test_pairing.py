"""A wrong pairing of model and data is refused, and both of the commands that the message gives work."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import traso
from traso import InputError
from traso.data.images import Images
from traso.data.labels import match_classes
from traso.seeds import seeded
from traso.steps.context import Context, paired_runtime

NET = """from torch import nn
def build():
    layers = [nn.Conv2d(3, 32, 5, padding=2), nn.Softplus(), nn.AvgPool2d(2), nn.Conv2d(32, 48, 5), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(48, 12))
"""
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STATED = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
NAMES = [f"class {name}" for name in "abcdefghijkl"]


def pictures(split):
    """Digits in pale red; and as two more classes, 0 and 1 in pale blue."""
    images, labels = torch.as_tensor(split.images[np.arange(len(split))]).float(), torch.from_numpy(split.labels)
    blue = (labels < 2) & (torch.arange(len(labels)) % 2 == 0)
    tint = torch.where(blue[:, None], torch.tensor([0.1, 0.2, 0.5]), torch.tensor([0.5, 0.2, 0.1]))[:, :, None, None]
    images = 0.3 + tint * F.interpolate(images / images.max(), 16, mode="bilinear")
    return (255 * images).round() / 255, labels + 10 * blue


@pytest.fixture(scope="module")
def network(digits):
    images, labels = pictures(digits.splits["train"])
    images, names = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1), {}
    exec(NET, names)
    with seeded(0):
        optimizer = torch.optim.Adam((network := names["build"]()).parameters(), 0.005)
        for rows in torch.randint(len(labels), (250, 32)):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def data(digits):
    return tuple(part[:200] for part in pictures(digits.splits["test"]))


@pytest.fixture(scope="module")
def truth(network, data):
    accuracy = traso.evaluate(traso.classifier(network, mean=MEAN, std=STD), *data, []).clean_accuracy.value
    assert accuracy > 0.85
    return accuracy


def save(data, name=str, change=lambda image, row: image):
    for row, (pixels, label) in enumerate(zip(*data, strict=True)):
        (folder := Path("data", name(int(label)))).mkdir(parents=True, exist_ok=True)
        image = change(Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).numpy()), row)
        image.save(folder / f"{row}.png", exif=image.getexif())


def tagged(image, row):
    image.getexif()[0x0112] = 6 if row % 3 == 0 else 1
    return image


def with_margin(image, row):
    """So that Resize(26) and CenterCrop(16) give the digit back."""
    framed = Image.new("RGB", (26, 26), (76, 76, 76))
    framed.paste(image, (5, 5))
    return framed.resize((16, 16), Image.Resampling.LANCZOS)


def swapped(image, row):
    return Image.merge("RGB", image.split()[::-1])


AS_TEXT = sorted(map(str, range(12)))
WRONG = {
    "no mean and std": ((), {}, "--mean"),
    "the mean alone": (STATED[:2], {}, "--std"),
    "folders sorted as text": (STATED, {"name": AS_TEXT.__getitem__}, "--class-order text"),
    "names with numbers": (STATED, {"name": lambda label: f"type_{label}"}, "--class-order natural"),
    "names in another order": (STATED, {"name": lambda label: NAMES[(5 * label + 1) % 12]}, "--classes"),
    "names with commas": (STATED, {"name": lambda label: f"{(5 * label + 1) % 12:02}, misc"}, "--classes"),
    "EXIF tags that training ignored": (STATED, {"change": tagged}, "--no-exif"),
    "a margin": ((*STATED, "--resize", 26, "--crop", 16), {"change": with_margin}, "--resize-all"),
    "OpenCV's channels": (STATED, {"change": swapped}, "--bgr"),
    "larger files": (STATED, {"change": lambda image, row: image.resize((32, 32))}, "--input-size 3,16,16"),
    "oblong files": (
        (*STATED, "--input-size", "3,16,16"),
        {"change": lambda image, row: image.resize((48, 16))},
        "--resize 16,16",
    ),
}


def imported(cli, network, *options):
    Path("net.py").write_text(NET)
    torch.save(network.state_dict(), "net.pt")
    return cli("import-model", "net.py:build", "--weights", "net.pt", *options)


def accuracy(cli, model, *options):
    return cli("evaluate", "--data", "data", "--attack", "none", *options, after=model)


def follow_both(cli, refusal):
    commands = re.search(r"To take that: traso (.*)\. To go on as it is: traso (.*)", refusal.stderr).groups()
    return [accuracy(cli, cli(*shlex.split(command))).metrics["clean_accuracy"] for command in commands]


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_pairing_is_refused_with_a_remedy(case, cli, network, data, truth):
    options, how, remedy = WRONG[case]
    save(data, **how)
    refusal = accuracy(cli, imported(cli, network, *options), "--limit", 3)
    assert refusal.refused(remedy)
    taken, kept = follow_both(cli, refusal)
    assert taken > truth - 0.08
    assert kept < taken - 0.05


def test_labels_that_count_from_1_on_few_images(cli, network, data):
    few = [part[data[1] < 11][:12] for part in data]
    save(few, lambda label: str(label + 1))
    refusal = accuracy(cli, imported(cli, network, *STATED))
    assert refusal.refused("--class-order from-1")
    taken, kept = follow_both(cli, refusal)
    assert (taken > 0.8, kept < 0.1) == (True, True)


def test_arrays_whose_labels_reach_past_the_last_output(cli, network, data, truth):
    np.savez("data.npz", x=data[0], y=data[1] + 1)
    run = ("evaluate", "--data", "data.npz", "--attack", "none")
    assert cli(*run, after=imported(cli, network, *STATED)).refused("--class-order")
    assert (
        cli(*run, after=imported(cli, network, *STATED, "--class-order", "from-1")).metrics["clean_accuracy"] == truth
    )


@pytest.mark.parametrize(
    "step", [("attack",), ("calibrate", "--fpr", 0.3), ("train", "--epochs", 1), ("sweep",), ("optimize-strategy",)]
)
def test_every_step_checks(step, cli, network, data):
    save(data, AS_TEXT.__getitem__)
    assert cli(*step, "--data", "data", after=imported(cli, network, *STATED)).refused("--class-order text")


def test_a_right_pairing_costs_few_passes_and_its_adversarial_examples_are_no_wrong_one(network, data):
    model = traso.classifier(network, mean=MEAN, std=STD)
    examples = traso.attack(model, *data, "deepfool")["images"]
    bare = nn.Sequential(model)
    assert traso.evaluate(bare, examples, data[1], []).clean_accuracy.value < 0.1
    images = Images.of(*data)
    assert paired_runtime(bare, images, images, Context()).model.passes["forward"] < 300


@pytest.mark.parametrize("seed", range(12))
def test_an_untrained_model_is_not_refused_and_never_reliable(seed, data):
    with seeded(seed):
        model = nn.Sequential(nn.Flatten(), nn.Linear(768, 12))
    count = (200, 30, 8)[seed % 3]
    assert not traso.evaluate(model, data[0][:count], data[1][:count]).reliable


@pytest.mark.parametrize(
    ("stated", "change"),
    [
        ({}, lambda labels: labels),
        ({"mean": MEAN, "std": STD}, lambda labels: (labels + 1).clamp_max(11)),
        ({"mean": MEAN, "std": STD}, lambda labels: torch.tensor(list(map(int, AS_TEXT)))[labels]),
        ({"mean": MEAN, "std": STD}, lambda labels: torch.tensor(list(map(int, AS_TEXT))).argsort()[labels]),
        ({"mean": MEAN, "std": STD}, lambda labels: (5 * labels + 1) % 12),
    ],
)
def test_in_python(stated, change, network, data, truth):
    images, labels = (part[data[1] < 11] for part in data)
    names = {"model": traso.classifier(network, **stated) if stated else network, "labels": change(labels)}
    with pytest.raises(InputError) as refusal:
        traso.evaluate(names["model"], images, names["labels"])
    found = []
    for call in re.search(r"To take that: (?:give )?(.*)\. To go on as it is: (.*)", str(refusal.value)).groups():
        made = eval(call, {"traso": traso, "torch": torch}, names)
        given = names | {"labels" if torch.is_tensor(made) else "model": made}
        found.append(traso.evaluate(given["model"], images, given["labels"], []).clean_accuracy.value)
    assert found[0] > truth - 0.05 > found[1] + 0.1


def test_twenty_thousand_names_are_matched():
    names = [f"Species_{n}" for n in range(20_000)]
    assert match_classes([f"species {n}" for n in range(20_000)][::-1], names, 20_000) == list(range(20_000))[::-1]
