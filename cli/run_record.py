"""What MLflow learns from a step's artifacts, as the step ends or later through `traso sync`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from traso.cli.startup import importing
from traso.store.artifact import Artifact
from traso.store.catalog import Store
from traso.store.model import read_history
from traso.store.strategy import read_searches
from traso.store.tracking import Metrics, Tracker

_WITH_FIGURES = ("model", "strategy", "detector", "evaluation", "sweep")


def log_outputs(tracker: Tracker, outputs: Sequence[Artifact], store: Store) -> None:
    for artifact in outputs if tracker.run_id else ():
        label = artifact.provenance.get("label") if len(outputs) > 1 else None
        tracker.log_parameters({"-".join(filter(None, [artifact.kind, label])): artifact.settings})
        if artifact.kind == "strategy":
            _log_searches(tracker, artifact, nested=len(outputs) > 1)
        if artifact.kind in _WITH_FIGURES and (artifact.kind != "model" or "recipe" in artifact.settings):
            tracker.log_figures(partial(_figures, artifact, store))


def log_past_step(tracker: Tracker, outputs: Sequence[Artifact], store: Store, status: str | None) -> bool:
    """Fill in a run from its artifacts alone. Returns whether the record is whole."""
    made, last_epoch = outputs[-1].provenance, 0
    tracker.rename(made.get("title") or made.get("command") or outputs[-1].kind)
    tracker.log_parameters(made.get("options", {}))
    for model in (artifact for artifact in outputs if artifact.kind == "model" and "recipe" in artifact.settings):
        history, logged = read_history(model), tracker.logged_steps("epoch")
        epochs = {int(epoch): row for row, epoch in enumerate(history["epoch"]) if epoch not in logged}
        tracker.log_curves({epoch: {key: history[key][row] for key in history} for epoch, row in epochs.items()})
        last_epoch = len(history["epoch"]) + 1
    started, ended = moment(made.get("started")), moment(made.get("created"))
    seconds = {"seconds": round(ended - started, 3)} if started and ended else {}
    tracker.log_metrics({**_metrics(outputs), **seconds}, last_epoch)
    log_outputs(tracker, outputs, store)
    inputs = (store.ancestor(outputs[-1], kind, n) for kind, own in outputs[-1].inputs.items() for n in range(len(own)))
    # The outputs go last here, since they mark the record as whole.
    ended_well = status is None or tracker.end(status, ended)
    tracker.log_lineage([artifact for artifact in inputs if artifact], outputs)
    return ended_well and tracker.is_whole


def moment(text: str | None) -> float | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text or "").timestamp()
    return None


def _metrics(outputs: Sequence[Artifact]) -> Metrics:
    found: dict[str, float | None] = {}
    for artifact in outputs:
        results = {key: value for key, value in artifact.results.items() if not isinstance(value, dict)}
        if artifact.kind == "adversarial":
            label = artifact.provenance.get("label") or artifact.settings["attack"]["name"]
            found |= {"n": results.get("n"), f"success_rate/{label}": results.get("success_rate")}
        elif chosen := artifact.results.get("checkpoints", {}).get(artifact.settings.get("checkpoint")):
            found |= {"checkpoint_epoch" if key == "epoch" else key: value for key, value in chosen.items()}
            found["epochs"] = len(read_history(artifact).get("epoch", ()))
        elif len(outputs) == 1:
            found |= results
    return found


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
