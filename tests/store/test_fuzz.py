"""traso's own readers. Whatever they are given, they answer or refuse, and give no traceback."""

import json
import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from traso import InputError
from traso.attacks.methods import plan_attacks
from traso.cli.framework import options
from traso.cli.framework.pipe import parse_record
from traso.data.sources import read_dataset
from traso.detect.evaluation.sweep import parse_sweep
from traso.models.building import describe
from traso.store.hdf5.artifact import JSON_ATTRIBUTES, Artifact
from traso.store.hdf5.digest import ArrayHash, digest_of
from traso.store.workspace.catalog import Store
from traso.threats import STANDARD, choose_budgets

RELEASED = Path(__file__).parent / "format1"
ROUNDS = int(os.environ.get("TRASO_FUZZ_ROUNDS", "12"))
WORDS = "pgd cw translate scale noise flip small-cnn timm torchvision l2 inf nan 255 8 0 1e999 ² ٣ .py a.h5 ~x \0 é"
SPECS = st.lists(st.sampled_from([*WORDS.split(), *":-/,.= x", "..", "9" * 5000]), max_size=6).map("".join) | st.text()
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["artifacts", "model", "tags", "experiment"]), inner)
    ),
)
READERS = [
    lambda text: choose_budgets(options.numbers(text), None),
    lambda text: choose_budgets([], text),
    lambda text: plan_attacks(options.words(text), [STANDARD]),
    lambda text: plan_attacks(["pgd", "cw"], [STANDARD], options.attack_settings([f"steps={text}", text])),
    lambda text: parse_sweep([text]),
    lambda text: Store(RELEASED).find(text),
    lambda text: text.strip("./~") and read_dataset(text),
    describe,
    options.shape,
    options.sides,
    options.seconds,
]


@pytest.mark.parametrize("read", READERS, ids=range(len(READERS)))
@given(SPECS)
def test_any_spec(read, text):
    # A command line cannot hold a NUL. A name that the file system refuses gets one line too.
    with suppress(InputError, OSError):
        read(text.replace("\0", ""))


@given(
    st.binary()
    | JSON.map(json.dumps).map(str.encode)
    | SPECS.map(lambda s: json.dumps({"artifacts": {"model": s}}).encode())
)
def test_any_pipe_record(content):
    with suppress(InputError):
        for paths in parse_record(content).artifacts.values():
            assert all(map(Artifact.open, paths))


VALUES = [
    None,
    -1,
    0,
    1,
    7,
    10**6,
    10**30,
    0.5,
    1e308,
    True,
    "",
    "x",
    "../x.py:f",
    "\ud800",
    [],
    [0],
    [1, 2, 3],
    {},
    {"a": 1},
]
EDITS = [
    lambda array: array[:0] if array.ndim else array[None],
    lambda array: array[1:] if array.ndim else array,
    lambda array: array[None],
    lambda array: array.ravel()[:1].reshape(()),
    lambda array: array[::-1] if array.ndim else array,
    lambda array: np.zeros_like(array),
    lambda array: np.full(array.shape, b"\xff"),
    lambda array: np.ones(array.shape, "f8"),
    lambda array: np.full_like(array, np.nan if array.dtype.kind == "f" else 99),
    lambda array: np.full_like(array, -7) if array.dtype.kind in "if" else array,
    lambda array: array + 2**40 if array.dtype.itemsize == 8 and array.dtype.kind in "if" else array,
]


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


def forge(path, draw):
    """Change one value or array, and put the digest right again. Returns what it did."""
    with h5py.File(path, "r+") as file:
        parts, names = {key: json.loads(file.attrs[key]) for key in JSON_ATTRIBUTES}, []
        file.visit(lambda name: names.append(name) if isinstance(file[name], h5py.Dataset) else None)
        if draw.random() < 0.6:
            holder, key = draw.choice([place for part in parts.values() for place in places(part)])
            holder[key] = change = draw.choice(VALUES)
            if draw.random() < 0.2:
                del holder[key]
        else:
            key, change = draw.choice(names), draw.randrange(len(EDITS) + 1)
            array = np.asarray(file.pop(key)[()])
            if change < len(EDITS):
                file[key] = EDITS[change](array)
        described = {}
        for name in (name for name in names if name in file):
            (hashed := ArrayHash()).update(np.asarray(file[name][()], file[name].dtype))
            described[name] = hashed.describe(file[name])
        file.attrs.update({name: json.dumps(part) for name, part in parts.items()})
        file.attrs["digest"] = digest_of(file.attrs["kind"], described, *(parts[name] for name in JSON_ATTRIBUTES[:3]))
    return key, change


def users_of(kind):
    other = {name: next(RELEASED.glob(f"{name}-*.h5")) for name in ("model", "dataset")}
    model, data, few = ("--model", other["model"]), ("--data", other["dataset"]), ("--limit", 12)
    return {
        "dataset": [("evaluate", *model, "--data", "forged.h5", "--attack", "fgsm", *few)],
        "model": [
            ("evaluate", "--model", "forged.h5", *data, "--attack", "fgsm", *few),
            ("export", "forged.h5", "--out", "w.pt", "--overwrite"),
        ],
        "strategy": [("train", *data, "--strategy", "forged.h5", "--method", "n-fgsm", "--epochs", 1, *few)],
        "adversarial": [("evaluate", *model, *data, "--adversarial", "forged.h5", "--attack", "none")],
        "detector": [
            ("detect", "--detector", "forged.h5", *model, *data, *few),
            ("calibrate", "--detector", "forged.h5", *model, "--fpr", 0.2),
        ],
    }.get(kind, [])


@pytest.mark.parametrize("original", sorted(RELEASED.rglob("*.h5")), ids=lambda path: path.stem[:14])
def test_a_forged_artifact_with_a_true_digest(cli, original, monkeypatch):
    shutil.copytree(RELEASED / "0.2.0", cli.store / "artifacts")
    for path in RELEASED.glob("*.h5"):
        shutil.copy(path, cli.store / "artifacts")
    # Drawing is slow, and has the same data to fail on without it.
    monkeypatch.setattr("traso.cli.report.page._as_svg", lambda figure: "")
    statuses = set()
    for seed in range(ROUNDS):
        Path("forged.h5").unlink(missing_ok=True)
        change = forge(shutil.copy(original, "forged.h5"), random.Random(f"{original.name} {seed}"))
        for command in [("inspect", "forged.h5"), ("report", "forged.h5"), *users_of(original.name.partition("-")[0])]:
            print(seed, change, command[0])
            statuses.add(status := cli(*command).status)
            assert status in (0, 2)
            if status and command[0] == "inspect":
                break
    assert statuses == {0, 2}


@pytest.mark.parametrize("original", sorted(RELEASED.glob("*.h5")), ids=lambda path: path.stem[:14])
def test_a_file_with_damaged_bytes_is_refused_or_unchanged(original, tmp_path):
    content, digest, refused = original.read_bytes(), Artifact.open(original).digest, 0
    for seed in range(5 * ROUNDS):
        draw, damaged = random.Random(seed), bytearray(content)
        for _ in range(draw.choice([1, 4])):
            damaged[draw.randrange(min(len(damaged), draw.choice([6000, 10**9])))] ^= 1 << draw.randrange(8)
        (path := tmp_path / f"{seed}.h5").write_bytes(damaged if seed % 9 else damaged[: draw.randrange(len(damaged))])
        try:
            assert Artifact.open(path).verify().digest == digest
        except InputError:
            refused += 1
    assert refused
