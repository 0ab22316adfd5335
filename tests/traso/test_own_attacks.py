"""A user's attack is theirs: its settings mean what it says, and its draws follow from the seed."""

import pytest
import torch

import traso
from tests.models import Linear

LINEAR = Linear()


def attack(folder, source, **settings):
    (folder / "mine.py").write_text(f"import torch\n{source}")
    return traso.attack(LINEAR.model, LINEAR.images, LINEAR.labels, f"{folder}/mine.py:run", eps=0.1, **settings)


@pytest.mark.parametrize(
    ("name", "default", "value"),
    [
        ("search", "binary", "linear"),
        ("steps", 5, 0),
        ("restarts", False, True),
        ("candidates", 0.1, 0.5),
        ("lr", None, "auto"),
        ("alpha", 1.0, 0.0),
        ("confidence", 0.0, -1.0),
    ],
)
def test_a_setting_may_share_its_name_with_a_built_in_one(tmp_path, name, default, value):
    source = f"def run(task, {name}={default!r}):\n    return task.images + 0.1 * ({name} == {value!r})"
    assert torch.allclose(attack(tmp_path, source, **{name: value})["distance"], torch.tensor(0.1))


def test_a_setting_must_still_be_of_its_defaults_type(tmp_path):
    with pytest.raises(traso.InputError, match="true or false"):
        attack(tmp_path, "def run(task, search=False):\n    return task.images", search="no")


def test_its_failure_is_reported_as_its_own(tmp_path):
    with pytest.raises(traso.InputError, match=r"attack run failed.*'size'"):
        attack(tmp_path, "def run(task, size):\n    return task.images")


def test_its_draws_follow_from_the_seed_and_not_from_the_callers_stream(tmp_path):
    source, found = "def run(task):\n    return task.images + 0.1 * torch.rand_like(task.images)", []
    for seed in (0, 0, 1):
        torch.rand(1)
        found.append(attack(tmp_path, source, seed=seed)["images"])
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2])
