"""AutoAttack, FAB and Square: their authors' code, through pyautoattack.

That code judges its own progress, so it gets the float32 twin.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from traso.attacks.task import Task
from traso.seeds import seeded

NORM_NAMES = {"linf": "Linf", "l2": "L2"}
SQUARE_QUERIES = 5000
_RIVALS = 9
# What AutoAttack's own warnings say, and the finding that each is.
_WARNINGS = {
    "zero gradient": "zero_gradients",
    "dynamic defense": "inner_gradients",
    "Square Attack has decreased": "square_warning",
}


class LibraryModel(nn.Module):
    """A twin that takes any number of images, and gives zero gradients where it has none."""

    def __init__(self, task: Task, twin: nn.Module) -> None:
        super().__init__()
        self.twin, self.batch_size = twin, task.runtime.batch_size
        # torchattacks finds the device from a parameter.
        self.zero = nn.Parameter(task.images.new_zeros(()), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.cat([self.twin(batch) for batch in images.split(self.batch_size)])
        if images.requires_grad and not logits.requires_grad:
            return logits + self.zero * images.sum()
        return logits


@contextmanager
def library_run(task: Task) -> Iterator[int]:
    """Give a library its seed. It may then use and reseed the global generators."""
    seed = int(torch.randint(2**31, (), generator=task.generator, device=task.generator.device))
    with seeded(seed), warnings.catch_warnings(action="ignore"):
        yield seed


def autoattack(task: Task) -> Tensor:
    """The standard version: APGD-CE, targeted APGD, targeted FAB and Square."""
    return _run(task, ["apgd-ce", "apgd-t", "fab-t", "square"])


def fab(task: Task, steps: int = 100) -> Tensor:
    return _run(task, ["fab-t"], fab_steps=steps)


def square(task: Task, queries: int = SQUARE_QUERIES) -> Tensor:
    with library_run(task) as seed, torch.no_grad():
        attack = _standard(task, seed).square
        attack.n_queries = queries
        # A short run goes through the whole schedule of square sizes.
        attack.rescale_schedule = queries < SQUARE_QUERIES
        attack.init_hyperparam(task.images)
        # Unlike `perturb`, this also returns the best point of an image that it did not break.
        return attack.attack_single_run(task.images, task.labels)[1]


def _standard(task: Task, seed: int) -> Any:
    from pyautoattack import AutoAttack

    model, budget = LibraryModel(task, task.runtime.exact), task.budget
    return AutoAttack(model, norm=NORM_NAMES[budget.norm], eps=budget.eps, seed=seed, device=task.runtime.device)


def _run(task: Task, stages: list[str], fab_steps: int = 100) -> Tensor:
    classes = task.runtime.classes
    if "apgd-t" in stages and classes < 4:
        task.findings["untargeted_for_dlr"] += 1
        stages = [stage.replace("apgd-t", "apgd-dlr") for stage in stages if classes > 2 or stage != "apgd-t"]
    with library_run(task) as seed, _collect_warnings(task):
        adversary = _standard(task, seed)
        adversary.attacks_to_run, adversary.fab.n_iter = stages, fab_steps
        adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = min(_RIVALS, classes - 1)
        batch_size = task.runtime.batch_size
        return adversary.run_standard_evaluation(task.images, task.labels, batch_size=batch_size)[0].detach()


@contextmanager
def _collect_warnings(task: Task) -> Iterator[None]:
    from pyautoattack import checks

    def collect(record: logging.LogRecord) -> bool:
        task.findings.update(finding for words, finding in _WARNINGS.items() if words in record.getMessage())
        return False

    # The library never clears these counts, so one dynamic model would taint all later ones.
    checks.funcs.update(dict.fromkeys(checks.funcs, 0))
    logger = logging.getLogger("auto-attack")
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)
