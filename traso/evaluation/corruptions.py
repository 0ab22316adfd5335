"""Accuracy under the common corruptions. It is an average over random damage, and no worst case."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from traso.attacks.verify import Arrays
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.corruptions.corrupt import corrupt, draw_severities
from traso.corruptions.table import CORRUPTIONS, SEVERITIES
from traso.data.images import Images
from traso.models.outputs import predict
from traso.rates import ClusteredRate, Rate
from traso.runtime import Runtime
from traso.runtime.collecting import Collected


@dataclass(frozen=True)
class CorruptionResult:
    """The model's answer on each image, under each kind, at one severity or at all five."""

    labels: Tensor
    severities: Tensor  # by image, kind and try
    predictions: Tensor  # likewise
    seed: int

    def __repr__(self) -> str:
        return f"CorruptionResult({self.accuracy})"

    @property
    def correct(self) -> Tensor:
        return self.predictions == self.labels[:, None, None]

    @property
    def has_all_severities(self) -> bool:
        return self.severities.shape[2] == len(SEVERITIES)

    @property
    def accuracy(self) -> Rate:
        """The mean over images, kinds and severities."""
        return ClusteredRate.of(self.correct)

    @property
    def by_kind(self) -> dict[str, Rate]:
        return dict(zip(CORRUPTIONS, map(ClusteredRate.of, self.correct.unbind(1)), strict=True))

    @property
    def by_severity(self) -> dict[int, Rate]:
        """Each image meets a severity equally often, so its verdicts there fill a row."""
        correct, count = self.correct, len(self.labels)
        return {own: ClusteredRate.of(correct[self.severities == own].view(count, -1)) for own in SEVERITIES}

    @property
    def grid(self) -> dict[str, list[Rate]]:
        """For each kind, the accuracy at each severity."""
        kinds = zip(CORRUPTIONS, self.correct.unbind(1), self.severities.unbind(1), strict=True)
        return {kind: [Rate.of(hits[met == own]) for own in SEVERITIES] for kind, hits, met in kinds}

    def metrics(self) -> dict[str, float | None]:
        name, (low, high) = "corruption_accuracy", self.accuracy.interval
        by_kind = {f"{name}/{kind}": rate.value for kind, rate in self.by_kind.items()}
        return {name: self.accuracy.value, f"{name}_low": low, f"{name}_high": high, **by_kind}


def evaluate_corruptions(
    runtime: Runtime,
    images: Images,
    *,
    all_severities: bool = False,
    seed: int = 0,
    progress: Progress = no_progress,
    journal: Journal = no_journal,
) -> CorruptionResult:
    """Judge every image under every kind, at a random severity or at all five."""
    job, pieces = "corruptions, all severities" if all_severities else "corruptions", runtime.blocks(images)
    done, total = 0, sum(map(len, pieces[runtime.team.rank :: runtime.team.size]))

    def judge(block: Images) -> Arrays:
        every = torch.tensor(SEVERITIES).repeat(len(block), len(CORRUPTIONS), 1)
        severities = every if all_severities else draw_severities(block.keys, seed)[:, :, None]
        clean, predictions = block.read(runtime.device), torch.empty_like(severities)
        for place, kind in enumerate(CORRUPTIONS):
            for tried, own in enumerate(severities[:, place].T):
                predictions[:, place, tried] = predict(runtime.logits(corrupt(clean, block.keys, kind, own, seed)))
            progress(job, done + len(block) * (place + 1) / len(CORRUPTIONS), total)
        return {"severities": severities.byte(), "predictions": predictions}

    def remembered(block: Images) -> Arrays:
        nonlocal done
        arrays = journal(f"{job} {int(block.index[0])}", partial(judge, block))
        progress(job, done := done + len(block), total)
        return arrays

    progress(job, 0, total)
    found = Collected(len(images), runtime.team.share(remembered, pieces))
    return CorruptionResult(images.labels, found["severities"], found["predictions"], seed)
