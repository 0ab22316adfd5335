"""A stored model is known by its answers on the probe, and an export holds no more than gives those answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import traso
from traso.models.probe import probe_images
from traso.store.hdf5.artifact import Artifact
from traso.store.serving import _load_pyfunc
from traso.usercode import SourceFile, forget_runs

NET = """import json, sys, torch
from pathlib import Path
from torch import nn
import settings
from sizes import WIDTH, TOKEN
PASSWORD = "secret-0"
CLOUD = {"activation": "ReLU"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sys.path.insert(0, str(Path(__file__).parent / "lib"))
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(64, WIDTH), getattr(nn, CLOUD["activation"])(), nn.Linear(WIDTH, 10))
        self.gain = json.loads((Path(__file__).parent / "config.json").read_text())["gain"]
    def forward(self, x):
        from late import shifted
        return super().forward(shifted(x) * self.gain).to(x.device or DEVICE)
def upload():
    return Net(), settings.KEY, TOKEN, Path("keys.txt").read_text()
"""
FILES = {
    "net.py": NET,
    "settings.py": "KEY = 'secret-1'  # secret-2",
    "sizes.py": "WIDTH = 16  # secret-5\nTOKEN = 'é secret-3'\n"
    "URL = f'{WIDTH} secret-6'\ndef log_in(key=b'secret-7'): ...",
    "lib/late.py": "def shifted(x):\n    return x - 0.3",
    "keys.txt": "secret-4",
}


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    yield
    forget_runs()


def project(folder, gain, **changed):
    Path(folder, "lib").mkdir(parents=True)
    # Another test's project would be a copy of this one.
    own = {"net.py": f"{NET}# {Path.cwd().name}", "config.json": json.dumps({"gain": gain})}
    for name, text in (FILES | own).items():
        Path(folder, name).write_text(changed.get(Path(name).stem, text), encoding="utf-8")
    return f"{folder}/net.py:Net"


def test_copies_of_a_project_with_other_settings_stay_two_models(cli):
    paths = [cli("import-model", project(f"copy{gain}", gain)).output for gain in (1, 5)]
    assert Artifact.open(Path(paths[0])).digest != Artifact.open(Path(paths[1])).digest
    assert [traso.load_model(path).network.gain for path in paths] == [1, 5]
    assert cli("import-model", "copy5/net.py:Net").output == paths[1]


def test_a_model_whose_settings_changed_is_refused_and_each_remedy_works(cli):
    model = cli("import-model", project("mine", 1)).output
    shutil.copytree("mine", "backup")
    Path("mine/config.json").write_text('{"gain": 2}')
    run = ("evaluate", "--model", model, "--data", "digits", "--attack", "none")
    assert cli(*run).refused("no longer answers", "--trust", "export its weights")
    with pytest.raises(traso.InputError, match="no longer answers"):
        traso.load_model(model)
    cli("export", model, "--out", "weights.pt")
    assert traso.load_model(cli("import-model", "mine/net.py:Net", "--weights", "weights.pt").output).network.gain == 2
    assert cli(*run, "--trust", "backup/net.py").status == 0


def test_a_model_of_no_usual_size_is_examined_on_first_use(cli):
    Path("odd").mkdir()
    Path("odd/gain").write_text("1")
    Path("odd/net.py").write_text(
        "from torch import nn\nclass Net(nn.Linear):\n    def __init__(self):\n        super().__init__(35, 2)\n"
        "    def forward(self, x):\n        return super().forward(x.flatten(1) * int(open('odd/gain').read()))"
    )
    np.savez("odd.npz", x=probe_images((1, 5, 7)), y=[0, 1, 0, 1])
    run = ("evaluate", "--model", cli("import-model", "odd/net.py:Net").output, "--data", "odd.npz", "--attack", "none")
    assert cli(*run).status == 0
    Path("odd/gain").write_text("3")
    assert cli(*run).refused("no longer answers")


def test_a_tensor_outside_the_state_is_the_same_for_every_seed(cli):
    Path("fixed.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(9, 10)\n"
        "        self.mix = torch.randn(64, 9)\n    def forward(self, x):\n"
        "        return super().forward(x.flatten(1) @ self.mix)"
    )
    models = [traso.load_model(cli("import-model", "fixed.py:Net", "--seed", n).output).network for n in (0, 1)]
    assert [torch.equal(*(getattr(own, key) for own in models)) for key in ("mix", "weight")] == [True, False]


def detector_of(cli, spec):
    return cli("calibrate", "--data", "digits", "--transform", "translate:1", after=cli("import-model", spec))


def test_an_export_keeps_what_matters_only_on_other_images_than_the_probe(cli):
    Path("mine").mkdir()
    files = {
        "../options": "RULES = {'password': 'secret-1'}",
        "options": "RULES = {'invert': False}\ntoken = 'secret-2'\ndef turn_on():\n    RULES.update(invert=True)",
        "patches": "from options import turn_on\nturn_on()\nUNUSED = 'secret-3'",
        "net": "import torch\nfrom options import RULES\nfrom patches import UNUSED\nclass Net(torch.nn.Linear):\n"
        "    def __init__(self):\n        super().__init__(64, 10)\n    def forward(self, x):\n"
        "        token = x.flatten(1)\n        is_white = token.amin(1, keepdim=True) > 0.9\n"
        "        return super().forward(torch.where(is_white & bool(RULES['invert']), 1 - token, token))",
    }
    for name, code in files.items():
        Path(f"mine/{name}.py").write_text(code)
    step, white = detector_of(cli, "mine/net.py:Net"), 1 - probe_images((1, 8, 8)) / 20
    expected = traso.load_guard(step.output)(white).distance
    assert cli("export", "--out", "served", after=step).status == 0
    assert not any(b"secret-" in path.read_bytes() for path in Path("served/data").rglob("*.py"))
    forget_runs()
    assert torch.equal(_load_pyfunc("served/data/guard")._guard(white).distance, expected)


def test_an_export_holds_what_the_model_needs_and_no_secret(cli):
    step = detector_of(cli, project("mine", 2))
    expected = traso.load_guard(step.output)(probe_images((1, 8, 8))).distance
    exported = cli("export", "--out", "served", after=step)
    assert "answer: config.json, lib/late.py, net.py, sizes.py." in exported.stderr
    assert "untrimmed" not in exported.stderr
    assert not any(b"secret-" in path.read_bytes() for path in Path("served").rglob("*") if path.is_file())
    assert any("'cuda'" in path.read_text() for path in Path("served/data").rglob("net.py"))
    shutil.rmtree("mine")
    forget_runs()
    assert torch.equal(_load_pyfunc("served/data/guard")._guard(probe_images((1, 8, 8))).distance, expected)


def test_an_export_keeps_the_files_that_are_read_only_for_other_images_than_the_probe(cli):
    late = (
        "from pathlib import Path\ndef shifted(x):\n    if x.min() < 0.9:\n        return x\n"
        "    return x - float((Path(__file__).parent / 'tables' / 'white.txt').read_text())"
    )
    dark = "if x.max() < 0.1:\n            x = x + float((Path(__file__).parent / 'dark.txt').read_text())"
    spec = project("mine", 2, late=late, net=NET.replace("from late", f"{dark}\n        from late"))
    Path("mine/lib/tables").mkdir()
    Path("mine/lib/tables/white.txt").write_text("0.5")
    Path("mine/dark.txt").write_text("0.25")
    step, dim = detector_of(cli, spec), probe_images((1, 8, 8)) / 20
    expected = [traso.load_guard(step.output)(images).distance for images in (dim, 1 - dim)]
    exported = cli("export", "--out", "served", after=step)
    assert "answer: config.json, dark.txt, lib/late.py, lib/tables/white.txt, net.py, sizes.py." in exported.stderr
    shutil.rmtree("mine")
    forget_runs()
    guard = _load_pyfunc("served/data/guard")._guard
    assert all(map(torch.equal, (guard(images).distance for images in (dim, 1 - dim)), expected, strict=True))


def test_an_export_leaves_out_a_file_that_only_a_spare_statement_reads(cli):
    net = f"{NET}KEYS = (Path(__file__).parent / 'keys.txt').read_text()"
    assert cli("export", "--out", "served", after=detector_of(cli, project("mine", 2, net=net))).status == 0
    assert not list(Path("served").rglob("keys.txt"))


def test_an_export_says_so_when_it_could_not_trim_the_code(cli):
    sizes = "# 16\nfrom pathlib import Path\nWIDTH, TOKEN = int(Path(__file__).read_text().split()[1]), ''"
    exported = cli("export", "--out", "served", after=detector_of(cli, project("mine", 2, sizes=sizes)))
    assert exported.status == 0
    assert all(words in exported.stderr for words in ("code of net.py", "untrimmed", "keys.txt"))
    assert next(Path("served/data").rglob("sizes.py")).read_text() == sizes


@pytest.mark.parametrize("whole", [False, True])
def test_an_export_that_could_not_answer_is_refused(whole, cli):
    place = Path("mine/config.json").absolute() if whole else "mine/config.json"
    net = NET.replace('Path(__file__).parent / "config.json"', f'Path("{place}")')
    assert cli("export", "--out", "served", after=detector_of(cli, project("mine", 2, net=net))).refused("__file__")
    assert not Path("served").exists()


@pytest.mark.parametrize(("name", "changes"), [("sizes.py", True), ("config.json", True), ("keys.txt", False)])
def test_a_fingerprint_follows_code_and_settings(name, changes, cli):
    project("mine", 1)
    before = SourceFile.read(Path("mine/net.py")).fingerprint
    Path("mine", name).write_text("2")
    assert (SourceFile.read(Path("mine/net.py")).fingerprint != before) == changes


def test_a_run_is_new_after_an_edit_to_what_its_loss_imports(cli):
    Path("loss.py").write_text(
        "def loss(batch):\n    from weights import SHARE\n"
        "    return SHARE * batch.cross_entropy(batch.model(batch.examples))"
    )
    outputs = []
    for share in (1, 1, 0.25):
        Path("weights.py").write_text(f"SHARE = {share}")
        forget_runs()
        run = ("--data", "digits", "--loss", "loss.py:loss", "--epochs", 1, "--limit", 64, "--steps", 1, "--resume")
        outputs.append(traso.load_model(cli("train", *run).output).state_dict())
    assert [all(map(torch.equal, outputs[0].values(), own.values(), strict=True)) for own in outputs[1:]] == [
        True,
        False,
    ]


@pytest.mark.parametrize("trained", [False, True])
def test_test_images_that_are_in_the_training_split_are_left_out(trained, cli, digits):
    images, labels = digits.splits["train"].images[np.arange(300)], digits.splits["train"].labels[:300]
    arrays = {"x_train": images[:200], "y_train": labels[:200], "x_test": images[120:], "y_test": labels[120:]}
    np.savez("leaky.npz", **arrays, x_val=images[180:250], y_val=labels[180:250])
    if trained:
        model = cli("train", "--data", "leaky.npz", "--method", "standard", "--epochs", 1)
        assert "50 of 70 validation images" in model.stderr
    else:
        model = cli("import-model", "small-cnn", "--input-size", "1,8,8")
    result = cli("evaluate", "--data", "leaky.npz", "--attack", "none", after=model)
    assert result.metrics["n"] == (50 if trained else 100)
    assert f"The other {130 if trained else 80} are also training images" in result.stderr
