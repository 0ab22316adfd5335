"""What MLflow learns from a step's artifacts, as the step ends or later through `traso sync`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from traso.callbacks import Progress
from traso.cli.framework.startup import importing
from traso.cli.output.naming import model_name
from traso.errors import InputError
from traso.store.hdf5 import Artifact
from traso.store.tracking.paths import without_folders
from traso.store.tracking.tracker import OUTPUTS_TAG, STEP_TAG, DeletedExperimentError, Tracker
from traso.store.workspace.catalog import Store
from traso.store.workspace.endings import endings
from traso.store.workspace.scratch import Workspace

log = logging.getLogger(__name__)


def training_of(model: Artifact, store: Store) -> tuple[str, int | None]:
    """Find the method and the seed that trained a model, also one that was imported again with the same weights."""
    for own in reversed(store.lineage([model])):
        if own.kind == "model" and "recipe" in own.settings:
            return own.settings["recipe"]["method"], own.settings.get("seed")
        if "weights" in own.provenance.get("options", {}):
            break
    return "imported", None


def log_model(tracker: Tracker, model: Artifact, store: Store) -> None:
    """Log what the run's model is, under the same keys in every run, so that MLflow can group by them."""
    (method, seed), architecture = training_of(model, store), model.settings["model"]["architecture"]
    facts = {"model_name": model_name(model), "architecture": without_folders(architecture)}
    tracker.log_parameters(facts | {"training_method": method, "training_seed": seed})


def log_outputs(tracker: Tracker, outputs: Sequence[Artifact], store: Store) -> None:
    if not tracker.run_id:
        return
    for artifact in outputs:
        label = artifact.provenance.get("label") if len(outputs) > 1 else None
        tracker.log_parameters({"-".join(filter(None, [artifact.kind, label])): artifact.settings})
        if artifact.kind == "model":
            log_model(tracker, artifact, store)
        artifact.spec.log(tracker, artifact, len(outputs) == 1)
        if artifact.spec.has_figures(artifact):
            tracker.log_figures(partial(_figures, artifact, store))


def _figures(artifact: Artifact, store: Store) -> Iterator[tuple[str, Any]]:
    with importing():
        from traso.cli.figures.of_artifacts import figures_of
        from traso.cli.figures.style import styled

    with styled():
        yield from figures_of(artifact, store).items()


def sync_store(
    store: Store, tracker: Tracker, workspace: Workspace, experiment: str | None, progress: Progress
) -> tuple[dict[str, str], int]:
    """Record each step that MLflow lacks. Returns the runs' names by id, and the number of steps that failed."""
    runs = {run.info.run_id: run for run in tracker.all_runs()}
    recorded = {name for run in runs.values() for name in run.data.tags.get(OUTPUTS_TAG, "").split()}
    begun = {run.data.tags.get(STEP_TAG): run for run in runs.values()} | runs
    ended = {path.stem: ending.status for path, ending in endings(store.root)}
    steps = [own for own in _steps(store) if not recorded.issuperset(artifact.name for artifact in own)]
    filled, failed = {}, len(store.unreadable)
    for number, outputs in enumerate(steps):
        progress("syncing", number, len(steps))
        last, made = outputs[-1], outputs[-1].provenance
        run = begun.get(last.run_id) or begun.get(last.step)
        is_settled = run and (OUTPUTS_TAG in run.data.tags or run.info.lifecycle_stage != "active")
        if is_settled or store.is_at_work(last.step):
            continue
        status = run.info.status if run and run.info.status != "RUNNING" else ended.get(last.step, "FINISHED")
        try:
            _begin(outputs, run, status, tracker, workspace, experiment)
        except InputError as error:
            log.warning("%s: %s", last.name, error)
            failed += 1
            continue
        _log_step(tracker, outputs, store)
        workspace.close_run(status, partial(tracker.end, at=_moment(made.get("created"))))
        # Last, since it marks the record as whole.
        inputs = (store.ancestor(last, kind, n) for kind, own in last.inputs.items() for n in range(len(own)))
        tracker.log_lineage([artifact for artifact in inputs if artifact], outputs)
        filled[str(tracker.run_id)], failed = _title(last), failed + (not tracker.is_whole)
    progress("syncing", 1, 1)
    return filled, failed


def _steps(store: Store) -> list[list[Artifact]]:
    """List the results of each step, oldest first. What it imported on its way is an input, and no result."""
    steps: dict[str, list[Artifact]] = {}
    for artifact in sorted(store.newest_first(), key=lambda artifact: artifact.provenance.get("created", "")):
        if not artifact.provenance.get("on_the_way"):
            steps.setdefault(artifact.step, []).append(artifact)
    return list(steps.values())


def _begin(
    outputs: Sequence[Artifact], run: Any, status: str, tracker: Tracker, workspace: Workspace, experiment: str | None
) -> None:
    for artifact in outputs:
        artifact.verify()
    step, made = outputs[-1].step, outputs[-1].provenance
    experiment_id = run.info.experiment_id if run else _connect(tracker, made.get("experiment"), experiment)
    workspace.open_run(experiment_id, step, status)
    if run:
        tracker.go_on_with(run)
    else:
        tracker.begin(step, made.get("command", ""), made.get("tags", {}), at=_moment(made.get("started")))


def _connect(tracker: Tracker, own: str | None, given: str | None) -> str:
    """Connect to the step's own experiment, or to the one given if it has none or that was deleted."""
    try:
        return tracker.connect(own or given)
    except DeletedExperimentError:
        if not (own and given):
            raise
        return tracker.connect(given)


def _log_step(tracker: Tracker, outputs: Sequence[Artifact], store: Store) -> None:
    made, last_epoch = outputs[-1].provenance, 0
    tracker.rename(_title(outputs[-1]))
    tracker.log_options(made.get("options", {}))
    if all(artifact.kind != "model" for artifact in outputs) and (model := store.ancestor(outputs[-1], "model")):
        log_model(tracker, model, store)
    metrics: dict[str, float | None] = {}
    for artifact in outputs:
        metrics |= artifact.spec.metrics(artifact, len(outputs) == 1)
        if history := artifact.spec.history(artifact):
            logged = tracker.logged_steps("epoch")
            epochs = {int(epoch): row for row, epoch in enumerate(history["epoch"]) if epoch not in logged}
            tracker.log_curves({epoch: {key: history[key][row] for key in history} for epoch, row in epochs.items()})
            last_epoch = len(history["epoch"]) + 1
    if (started := _moment(made.get("started"))) and (ended := _moment(made.get("created"))):
        metrics["seconds"] = round(ended - started, 3)
    tracker.log_metrics(metrics, last_epoch)
    log_outputs(tracker, outputs, store)


def _title(artifact: Artifact) -> str:
    return artifact.provenance.get("title") or artifact.provenance.get("command") or artifact.kind


def _moment(text: str | None) -> float | None:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text or "").timestamp()
    return None
