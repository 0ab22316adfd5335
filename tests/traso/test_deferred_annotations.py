"""Annotations in a user's file may name what is imported only for a type checker."""

from pathlib import Path

from traso.usercode import forget_runs

CODE = """from typing import TYPE_CHECKING
from traso.models.builtin import small_cnn
if TYPE_CHECKING:
    from torch import Tensor, nn
    from traso import Task
def build(num_classes: int = 10) -> nn.Module:
    return small_cnn(num_classes=num_classes, in_chans=1)
def attack(task: Task, scale: float = 1.0) -> Tensor:
    return task.random_start()
"""


def test_a_model_and_an_attack_whose_annotations_cannot_be_evaluated(cli):
    Path("typed.py").write_text(CODE)
    model = cli("import-model", "typed.py:build", "--input-size", "1,8,8")
    assert model.status == 0, model.stderr
    attacked = cli("attack", "--data", "digits", "--method", "typed.py:attack", "--limit", 50, after=model)
    forget_runs()
    assert attacked.status == 0, attacked.stderr
