"""AutoAttack and FAB (Croce and Hein, 2020), and Square (Andriushchenko et al., 2020): their authors' code.

It comes from pyautoattack, and judges its own progress, so it gets the float32 twin.
"""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.attacks.losses import margin
from traso.attacks.task import Task
from traso.seeds import seeded
from traso.threats import L2, Linf, Threat

NORM_NAMES: dict[type[Threat], str] = {Linf: "Linf", L2: "L2"}
SQUARE_QUERIES = 5000
_RIVALS = 9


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
    """Standard AutoAttack: APGD-CE, targeted APGD, targeted FAB and Square."""
    return _run(task, ["apgd-ce", "apgd-t", "fab-t", "square"])


def fab(task: Task, steps: int = 100) -> Tensor:
    return _run(task, ["fab-t"], fab_steps=steps)


def square(task: Task, queries: int = SQUARE_QUERIES) -> Tensor:
    """Square, a random search that needs no gradient, on the margin of the best wrong class."""
    height, width = task.images.shape[2:]

    def judge(images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        logits = task[rows].runtime.logits(images[:, :, :height, :width])
        gap = -margin(logits, task.labels[rows])
        # A gap of exactly zero or NaN would leave the library an empty batch, which it cannot take.
        gap = gap.nan_to_num(-1.0) + (gap == 0) * 1e-30
        return gap, gap.clone()

    with library_run(task) as seed, torch.no_grad():
        attack, canvas = _standard(task, seed).square, F.pad(task.images, _square_padding(task), value=0.5)
        # Its start is a query too.
        attack.margin_and_loss, attack.n_queries = judge, queries - 1
        # A short run goes through the whole schedule of square sizes.
        attack.rescale_schedule = queries < SQUARE_QUERIES
        attack.init_hyperparam(canvas)
        # Unlike `perturb`, this also returns the best point of an image that it did not break.
        # It only hands the labels on to `judge`, so they can be rows.
        return attack.attack_single_run(canvas, torch.arange(len(task), device=canvas.device))[1][:, :, :height, :width]


def _square_padding(task: Task) -> tuple[int, int, int, int]:
    """The padding that L2 Square needs, which fails where its tiles, a fifth of the height, run past an edge."""
    height, width = task.images.shape[2:]
    tile = height // 5
    if isinstance(task.budget, Linf) or (tile and all(height % 5 // 2 <= side % tile for side in (height, width))):
        return 0, 0, 0, 0
    tile = -(-height // 5)
    return 0, -width % tile, 0, 5 * tile - height


def _standard(task: Task, seed: int) -> Any:
    from pyautoattack import AutoAttack

    model, budget = LibraryModel(task, task.runtime.module(exact=True)), task.budget
    return AutoAttack(model, norm=NORM_NAMES[type(budget)], eps=budget.eps, seed=seed, device=task.runtime.device)


def _run(task: Task, stages: list[str], fab_steps: int = 100) -> Tensor:
    classes = task.runtime.classes
    if "apgd-t" in stages and classes < 4:
        task.findings["untargeted_for_dlr"] += 1
        stages = [stage.replace("apgd-t", "apgd-dlr") for stage in stages if classes > 2 or stage != "apgd-t"]
    with library_run(task) as seed, _collect_warnings(task):
        adversary = _standard(task, seed)
        adversary.attacks_to_run, adversary.fab.n_iter = stages, fab_steps
        adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = min(_RIVALS, classes - 1)
        if any(_square_padding(task)):
            adversary.square.perturb = lambda images, labels: square(replace(task, images=images, labels=labels))
        batch_size = task.runtime.batch_size
        return adversary.run_standard_evaluation(task.images, task.labels, batch_size=batch_size)[0].detach()


@contextmanager
def _collect_warnings(task: Task) -> Iterator[None]:
    from pyautoattack import checks

    def collect(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        task.findings["inner_gradients"] += "dynamic defense" in message
        if stuck := re.search(r"(\d+) points with zero gradient", message):
            task.findings["zero_gradients"] += int(stuck[1])
        if gain := re.search(r"Square Attack has decreased the robust accuracy of ([\d.]+)%", message):
            task.findings["broken_by_square"] += round(float(gain[1]) / 100 * len(task))
        return False

    # The library never clears these counts, so one dynamic model would taint all later ones.
    checks.funcs.update(dict.fromkeys(checks.funcs, 0))
    logger = logging.getLogger("auto-attack")
    logger.addFilter(collect)
    try:
        yield
    finally:
        logger.removeFilter(collect)
