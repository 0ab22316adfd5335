"""What every attack is given."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from traso.attacks.losses import success_margin
from traso.models.outputs import logit_scale
from traso.runtime import Runtime
from traso.threats import Threat

# An example's margin must be this share of the highest logits, so that float32 rounding elsewhere cannot undo it.
_CLEAR_MARGIN = 1e-5


@dataclass(frozen=True)
class Judged:
    """For each image of a block, pixels whose float32 logits are known, so that they need no second pass."""

    images: Tensor
    logits: Tensor
    rows: Tensor  # a task's places in the two


@dataclass(frozen=True)
class Task:
    """Images to attack, with the model and the threat. Indexing gives the task of some rows."""

    runtime: Runtime
    images: Tensor  # clean, on the runtime's device
    labels: Tensor
    budget: Threat
    generator: torch.Generator = field(default_factory=torch.Generator)
    targets: Tensor | None = None  # the classes to reach; None: any wrong one
    stop_early: bool = False  # whether an image may be left alone once it is broken
    findings: Counter[str] = field(default_factory=Counter)  # keys of traso.attacks.findings
    judged: Judged | None = None

    @property
    def model(self) -> nn.Module:
        """Raw pixels to logits, at the speed that suits a search."""
        return self.runtime.module(exact=False)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> Task:
        targets = None if self.targets is None else self.targets[rows]
        judged = self.judged and replace(self.judged, rows=self.judged.rows[rows])
        return replace(self, images=self.images[rows], labels=self.labels[rows], targets=targets, judged=judged)

    def project(self, images: Tensor) -> Tensor:
        return self.budget.project(images, self.images)

    def project_and_round(self, images: Tensor) -> Tensor:
        return self.budget.project_and_round(images, self.images)

    def random_start(self) -> Tensor:
        return self.budget.sample(self.images, self.generator)

    def jitter(self, images: Tensor) -> Tensor:
        return self.budget.jitter(images, self.images, self.generator)

    def step(self, images: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        return self.budget.step(images, gradient, size, self.images)

    def margin(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return success_margin(logits, self.labels[rows], None if self.targets is None else self.targets[rows])

    def is_adversarial(self, logits: Tensor) -> Tensor:
        return self.margin(logits) > _CLEAR_MARGIN * logit_scale(logits)

    def is_fooled_by(self, images: Tensor) -> Tensor:
        """Which images are adversarial in float32, on the pixels that would be stored. No row may occur twice."""
        valid = self.project_and_round(images)
        logits = self.runtime.logits(valid)
        if self.judged:
            self.judged.images[self.judged.rows], self.judged.logits[self.judged.rows] = valid, logits
        return self.is_adversarial(logits)
