"""What a report shows of the common corruptions: each model's figures, and one image under every kind."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from traso.cli.figures.of_artifacts import classes_of
from traso.cli.report import tables
from traso.cli.report.collection import Collection
from traso.cli.report.gallery import as_png, class_name, clean_images
from traso.cli.report.measurements import Scope
from traso.corruptions.corrupt import corrupt
from traso.corruptions.table import CORRUPTIONS
from traso.evaluation.corruptions import CorruptionResult
from traso.rates import Rate
from traso.seeds import generator
from traso.store.hdf5 import Artifact
from traso.store.kinds.corruptions import read_corruptions


@dataclass(frozen=True)
class Picture:
    png: bytes
    title: str
    answer: str
    is_wrong: bool


@dataclass(frozen=True)
class UnderCorruptions:
    artifact: Artifact
    result: CorruptionResult

    @property
    def model(self) -> str:
        return self.artifact.inputs["model"][0]

    @property
    def scope(self) -> Scope:
        return Scope.of(self.artifact.tensor("source_key"), self.result.labels, None)

    @property
    def figures(self) -> dict[str, Rate | float]:
        by_kind = {CORRUPTIONS[kind].title: rate for kind, rate in self.result.by_kind.items()}
        clean = Rate.of(self.artifact.tensor("predictions") == self.result.labels)
        return {tables.CLEAN: clean, tables.CORRUPTED: self.result.accuracy, **by_kind}

    def gallery(self, found: Collection) -> list[Picture]:
        """Corrupt a random image again as the evaluation did: one that was right when clean, if any was."""
        result, answers = self.result, self.artifact.tensor("predictions")
        shuffled = torch.randperm(len(answers), generator=generator("gallery"))
        row = shuffled[(answers == result.labels)[shuffled].int().argmax()][None]
        clean = clean_images(self.artifact, found, self.artifact.tensor("source_index")[row])
        if clean is None:
            return []
        key, middle = self.artifact.tensor("source_key")[row], result.severities.shape[2] // 2
        shown = [("Original", clean, int(answers[row]))]
        for place, (kind, corruption) in enumerate(CORRUPTIONS.items()):
            severity, answer = result.severities[row, place, middle], int(result.predictions[row, place, middle])
            shown.append(
                (f"{corruption.title} {int(severity)}", corrupt(clean, key, kind, severity, result.seed), answer)
            )
        classes, label = classes_of(self.artifact, found.store), int(result.labels[row])
        return [
            Picture(as_png(image[0].numpy()), title, class_name(classes, answer), answer != label)
            for title, image, answer in shown
        ]


def under_corruptions(found: Collection) -> list[UnderCorruptions]:
    """Keep one evaluation for each model and sample: the newest of those with the most severities."""
    fullest_last = sorted(_evaluations(found), key=lambda own: own.result.has_all_severities)
    return list({(own.model, own.scope): own for own in fullest_last}.values())


def _evaluations(found: Collection) -> Iterator[UnderCorruptions]:
    for artifact in found.of_kind("evaluation"):
        if result := read_corruptions(artifact):
            yield UnderCorruptions(artifact, result)
