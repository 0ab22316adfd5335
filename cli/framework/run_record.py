"""What MLflow learns from a step's artifacts, as the step ends or later through `traso sync`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from traso.cli.framework.startup import importing
from traso.store.hdf5.artifact import Artifact
from traso.store.tracking.tracker import Tracker
from traso.store.workspace.catalog import Store


def log_outputs(tracker: Tracker, outputs: Sequence[Artifact], store: Store) -> None:
    if not tracker.run_id:
        return
    for artifact in outputs:
        label = artifact.provenance.get("label") if len(outputs) > 1 else None
        tracker.log_parameters({"-".join(filter(None, [artifact.kind, label])): artifact.settings})
        artifact.spec.log(tracker, artifact, len(outputs) == 1)
        if artifact.spec.has_figures(artifact):
            tracker.log_figures(partial(_figures, artifact, store))


def _figures(artifact: Artifact, store: Store) -> Iterator[tuple[str, Any]]:
    with importing():
        from traso.cli.figures.of_artifacts import figures_of
        from traso.cli.figures.style import styled

    with styled():
        yield from figures_of(artifact, store).items()
