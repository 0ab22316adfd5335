"""The manual's commands and programs, run on digits that stand in for CIFAR-10 and for the user's photographs."""

import importlib.util
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import typer
from torch.utils.data import DataLoader, TensorDataset

import traso
from tests.conftest import Cli
from tests.pictures import save_digits
from traso.cli.app import app
from traso.data.arrays import from_arrays
from traso.data.images import Images
from traso.data.pixels import as_bytes
from traso.models.builtin import small_cnn

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
COMMANDS = typer.main.get_command(app).commands
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# These install or serve, which other tests and CI itself do.
OTHER_PROGRAMS = ("python3", "pip", "pytest", "mlflow", "curl")
SHORT = """
[train]
epochs = 1
limit = 64
[optimize-strategy]
population = 2
probe-size = 8
[attack]
limit = 200
[evaluate]
limit = 12
adaptive-limit = 1
[sweep]
examples = 3
limit = 100
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def pipes(page):
    """Each line of the page's commands, as the words of its stages."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if not line.startswith(OTHER_PROGRAMS):
            yield [shlex.split(re.sub(r"^(torchrun .*--no-python|\w+=\w+) ", "", stage)) for stage in line.split("|")]


@pytest.fixture(scope="module")
def colour(digits):
    return {
        name: (as_bytes(split.images[np.arange(len(split))]).repeat(3, 1), split.labels)
        for name, split in digits.splits.items()
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory, colour):
    folder, test = tmp_path_factory.mktemp("project"), Images.of(*colour["test"])
    torch.manual_seed(0)
    model = traso.classifier(small_cnn(), mean=MEAN, std=STD)
    trained = traso.train(model, *colour["train"], method="standard", epochs=4, batch_size=32, augment=False).model
    torch.save(trained.network.state_dict(), folder / "net.pt")
    (folder / "net.py").write_text("from traso.models.builtin import small_cnn as build")
    (folder / "mine.py").write_text("\n".join(blocks("architecture.md", "python")))
    (folder / "traso.toml").write_text(SHORT)
    photos = save_digits(test[:60], folder / "photos", by_class=True)
    shutil.copy(save_digits(test[:20], folder / "uploads")[0], folder / "photo.jpg")
    (folder / "labels.csv").write_text(
        "file,animal\n" + "".join(f"{p.parent.name}/{p.name},{p.parent.name}\n" for p in photos)
    )
    np.savez(folder / "data.npz", x=colour["test"][0], y=colour["test"][1])
    cli, numbers = Cli(folder / "store"), [",".join(map(str, each)) for each in (MEAN, STD)]
    given = ("--weights", folder / "net.pt", "--mean", numbers[0], "--std", numbers[1], "--out", folder / "model.h5")
    step = cli("import-model", f"{folder}/net.py:build", *given)
    cli(
        "calibrate",
        "--data",
        folder / "data.npz",
        "--transform",
        "bit-depth:3",
        "--out",
        folder / "detector.h5",
        after=step,
    )
    return folder


@pytest.fixture
def user(cli, project, colour, tmp_path, monkeypatch):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("traso.data.sources.read_torchvision", lambda name: replace(from_arrays(colour), flips=False))
    return cli


@pytest.mark.parametrize("page", [page for page in PAGES if page != "benchmarks.md" and any(pipes(page))])
def test_the_commands_run(user, page):
    for stages in pipes(page):
        result = None
        for program, *arguments in stages:
            assert program == "traso"
            if arguments[0] == "ui":
                continue
            result = user(*(word for word in arguments if word != "-"), after=result if "-" in arguments else None)
            gated = any(word.startswith(("--min-", "--max-")) for word in arguments)
            assert result.status in (0, 3 * gated), (arguments, result.stderr)


def test_the_python_runs(user, colour):
    images, labels = map(torch.from_numpy, colour["test"])
    loader, train_loader = (
        DataLoader(TensorDataset(*map(torch.from_numpy, (x[:n], y[:n]))), 64)
        for (x, y), n in ((colour["test"], 12), (colour["train"], 300))
    )
    network, printed = traso.load_model("model.h5").network, []
    names = {"network": network, "images": images[:400], "labels": labels[:400], "loader": loader}
    names |= {"train_loader": train_loader, "print": lambda *values: printed.append(values)}
    for block in blocks("README.md", "python") + blocks("python.md", "python"):
        exec(block, names)
    assert (printed[0][0].value > 0.8, int(printed[-1][0])) == (True, labels[0])
    assert len(blocks("python.md", "python")[0].strip().splitlines()) <= 5


def test_the_recipe_for_robustbench_gives_its_model(cli, tmp_path, monkeypatch):
    # The copy that comes with torchattacks imports it, for ImageNet's files alone.
    monkeypatch.setitem(sys.modules, "pkg_resources", ModuleType("pkg_resources"))
    monkeypatch.setitem(sys.modules, "autoattack", None)
    exec(recipe := blocks("inputs.md", "python")[-1], {})
    zoo = sys.modules["robustbench.model_zoo.cifar10"]
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    network, folder = zoo.linf["Wong2020Fast"]["model"]().eval(), tmp_path / "robustbench" / "cifar10" / "Linf"
    folder.mkdir(parents=True)
    torch.save(network.state_dict(), folder / "Wong2020Fast.pt")
    Path("bench.py").write_text(recipe)
    model, images = traso.load_model(cli("import-model", "bench.py:build").output), torch.rand(2, 3, 32, 32)
    assert torch.allclose(model(images), network(images), atol=1e-5)


def test_the_example_of_traso_toml_is_one(user):
    Path("traso.toml").write_text(*blocks("pipelines.md", "toml"))
    record = user("evaluate", "--model", "model.h5", "--attack", "fgsm").record
    assert (record["experiment"], record["metrics"]["eps"], record["metrics"]["n"]) == ("birds", 4 / 255, 60)


def test_the_benchmarks_commands_exist():
    for program, *arguments in (stage for stages in pipes("benchmarks.md") for stage in stages):
        if program == "traso":
            assert COMMANDS[arguments[0]].make_context(arguments[0], arguments[1:]).params
        else:
            assert (program, arguments[0], bool(importlib.util.find_spec(arguments[1]))) == ("python", "-m", True)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_options_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        assert not target or ((ROOT if page == "README.md" else ROOT / "docs") / target).exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(Path(target).name or page, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
    known = {name for command in COMMANDS.values() for p in command.params for name in (*p.opts, *p.secondary_opts)}
    named = set(re.findall(r"`(--[a-z-]+)", PAGES[page])) - {"--help"}
    assert page == "benchmarks.md" or named <= known
