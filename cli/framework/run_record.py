"""What MLflow learns from a step's artifacts, as the step ends or later through `traso sync`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from traso.cli.framework.startup import importing
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.strategy import read_searches
from traso.store.tracking.tracker import Metrics, Tracker
from traso.store.workspace.catalog import Store

_WITH_FIGURES = ("model", "strategy", "detector", "evaluation", "sweep")


def log_outputs(tracker: Tracker, outputs: Sequence[Artifact], store: Store) -> None:
    for artifact in outputs if tracker.run_id else ():
        label = artifact.provenance.get("label") if len(outputs) > 1 else None
        tracker.log_parameters({"-".join(filter(None, [artifact.kind, label])): artifact.settings})
        if artifact.kind == "strategy":
            _log_searches(tracker, artifact, nested=len(outputs) > 1)
        if artifact.kind in _WITH_FIGURES and (artifact.kind != "model" or "recipe" in artifact.settings):
            tracker.log_figures(partial(_figures, artifact, store))


def _log_searches(tracker: Tracker, strategy: Artifact, *, nested: bool) -> None:
    children: dict[str, tuple[dict[str, Any], dict[int, Metrics]]] = {}
    for record, fitness in read_searches(strategy):
        curves = {n: {"search/best": row[0], "search/mean": row.mean()} for n, row in enumerate(fitness)}
        given = {key: record.pop(key, None) for key in ("epoch", "lr")}
        if nested:
            curves[len(fitness) - 1] |= record
            children[f"search before epoch {(given['epoch'] or 0) + 1:g}"] = (given, dict(curves))
        elif not tracker.logged_steps("search/best"):
            tracker.log_curves(curves)
    if children:
        tracker.log_children(children)


def _figures(artifact: Artifact, store: Store) -> Iterator[tuple[str, Any]]:
    with importing():
        from traso.cli.figures.of_artifacts import figures_of
        from traso.cli.figures.style import styled

    with styled():
        yield from figures_of(artifact, store).items()
