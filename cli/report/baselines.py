"""The evaluations of a report that were compared with a baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from traso.cli.figures.of_artifacts import classes_of
from traso.cli.output import baseline_tables
from traso.cli.output.terminal import Table
from traso.cli.report.collection import Collection
from traso.cli.report.gallery import clean_pictures
from traso.cli.report.measurements import Scope
from traso.evaluation.comparison import BaselineComparison
from traso.evaluation.result import Evaluation
from traso.store.hdf5 import Artifact
from traso.store.kinds.evaluation import read_evaluation

_LISTED, _PICTURED = 100, 8


@dataclass(frozen=True)
class AgainstBaseline:
    artifact: Artifact
    model: str
    result: Evaluation
    comparison: BaselineComparison
    classes: list[str]

    @property
    def scope(self) -> Scope:
        return Scope.of(self.result.keys, self.result.labels, self.result.budget if self.comparison.robust else None)

    @property
    def changes(self) -> Table:
        return baseline_tables.changes(self.result, self.comparison, self.model)

    @property
    def fallen_classes(self) -> Table:
        return baseline_tables.fallen_classes(self.comparison, self.classes)

    @property
    def lost_images(self) -> Table:
        return baseline_tables.lost_images(self.result, self.comparison, self.classes, _LISTED)

    def pictures(self, found: Collection) -> list[tuple[int, bytes]]:
        """Draw the first images that were lost, each with its row."""
        rows = (self.comparison.newly_breakable if self.comparison.robust else self.comparison.newly_wrong)[:_PICTURED]
        return list(zip(rows.tolist(), clean_pictures(self.artifact, found, rows), strict=False))

    def without_file_names(self) -> AgainstBaseline:
        return replace(self, comparison=replace(self.comparison, file_names={}))


def against_baselines(found: Collection) -> Iterator[AgainstBaseline]:
    """Yield the comparisons, the newest first."""
    for artifact in reversed(found.of_kind("evaluation")):
        if artifact.settings.get("comparison") and (comparison := (result := read_evaluation(artifact)).comparison):
            # The report's own name for the baseline tells it from every other model here.
            if (earlier := found.input_of(artifact, "evaluation")) and found.input_of(earlier, "model"):
                comparison = replace(comparison, baseline=found.member(earlier.inputs["model"][0]))
            model = found.member(artifact.inputs["model"][0])
            yield AgainstBaseline(artifact, model, result, comparison, classes_of(artifact, found.store))
