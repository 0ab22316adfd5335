"""What every attack is given."""

from collections import Counter
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from traso.attacks.losses import lead
from traso.attacks.norms import NORMS, admit, project
from traso.budget import Budget
from traso.models.outputs import logit_scale
from traso.runtime import Runtime

# An example must win by this share of the leading logits, so that float32 rounding elsewhere cannot undo it.
_CLEAR_LEAD = 1e-5


@dataclass(frozen=True)
class Judged:
    """For each image of a block, pixels whose float32 logits are known, so that they need no second pass."""

    images: Tensor
    logits: Tensor
    rows: Tensor  # a task's places in the two


@dataclass(frozen=True)
class Task:
    runtime: Runtime
    images: Tensor  # clean, on the runtime's device
    labels: Tensor
    budget: Budget
    generator: torch.Generator = field(default_factory=torch.Generator)
    targets: Tensor | None = None  # the classes to reach; None: any wrong one
    stop_early: bool = False  # whether an image may be left alone once it is broken
    findings: Counter[str] = field(default_factory=Counter)  # keys of traso.attacks.findings
    judged: Judged | None = None

    @property
    def model(self) -> nn.Module:
        """Raw pixels to logits, at the speed that suits a search."""
        return self.runtime.fast

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> "Task":
        targets = None if self.targets is None else self.targets[rows]
        judged = self.judged and replace(self.judged, rows=self.judged.rows[rows])
        return replace(self, images=self.images[rows], labels=self.labels[rows], targets=targets, judged=judged)

    def project(self, images: Tensor) -> Tensor:
        return project(images, self.images, self.budget)

    def admit(self, images: Tensor) -> Tensor:
        return admit(images, self.images, self.budget)

    def random_start(self) -> Tensor:
        noise = NORMS[self.budget.norm].random(self.images.shape, self.generator).to(self.images.device)
        return self.project(self.images.add(noise, alpha=self.budget.eps))

    def lead(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        return lead(logits, self.labels[rows], None if self.targets is None else self.targets[rows])

    def is_won(self, logits: Tensor) -> Tensor:
        return self.lead(logits) > _CLEAR_LEAD * logit_scale(logits)

    def is_won_by(self, images: Tensor) -> Tensor:
        """Judged in float32, on the pixels that would be stored. No image may occur twice."""
        admitted = self.admit(images)
        logits = self.runtime.logits(admitted)
        if self.judged:
            self.judged.images[self.judged.rows], self.judged.logits[self.judged.rows] = admitted, logits
        return self.is_won(logits)
