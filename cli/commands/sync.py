"""`traso sync`."""

from typing import TYPE_CHECKING

import typer

from traso.cli import options, pipe, terminal
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.store.artifact import Artifact
    from traso.store.catalog import Store


def sync(
    store: options.StoreFolder = options.DEFAULT_STORE,
    experiment: options.Experiment = None,
    as_json: options.Json = False,
) -> None:
    """Fill MLflow from the store's artifacts, for steps that ran with --no-track or lost their server.

    Example: traso sync --store /shared/traso-store
    """
    from traso.cli.housekeeping import keeping_house
    from traso.cli.run_record import log_past_step, moment
    from traso.store.endings import endings
    from traso.store.tracking import OUTPUTS_TAG, STEP_TAG

    rows, failed = [], 0
    with terminal.reporting(quiet=False) as progress, keeping_house(store) as (found, tracker, _):
        tracker.connect(experiment)
        runs = {run.info.run_id: run for run in tracker.all_runs()}
        recorded = {name for run in runs.values() for name in run.data.tags.get(OUTPUTS_TAG, "").split()}
        begun = {run.data.tags.get(STEP_TAG): run for run in runs.values()} | runs
        steps = [own for own in _steps(found) if not recorded.issuperset(artifact.name for artifact in own)]
        ended = {path.stem: ending.status for path, ending in endings(found.root)}
        for number, outputs in enumerate(steps):
            progress("syncing", number, len(steps))
            last, made = outputs[-1], outputs[-1].provenance
            run = begun.get(last.run_id) or begun.get(last.step)
            if found.is_at_work(last.step) or (run and OUTPUTS_TAG in run.data.tags):
                continue
            try:
                for artifact in outputs:
                    artifact.verify()
                if run:
                    tracker.go_on_with(run.info.run_id)
                else:
                    tracker.connect(made.get("experiment") or experiment)
                    started = moment(made.get("started"))
                    tracker.begin(last.step, made.get("command", ""), made.get("tags", {}), at=started)
            except InputError as error:
                terminal.say(f"{last.name}: {error}")
                failed += 1
                continue
            status = None if run and run.info.status != "RUNNING" else ended.get(last.step, "FINISHED")
            failed += not log_past_step(tracker, outputs, found, status)
            rows.append([made.get("title") or made.get("command"), tracker.run_id])
        progress("syncing", 1, 1)
    record = {"command": "sync", "run_ids": [row[1] for row in rows], "metrics": {"runs": len(rows), "failed": failed}}
    pipe.emit(record, [terminal.Table(f"{len(rows)} runs filled in", ["step", "run"], rows)], as_json=as_json)
    if failed:
        terminal.say(f"error: {failed} step(s) could not be recorded whole, for the reasons above.")
        raise typer.Exit(1)


def _steps(store: "Store") -> list[list["Artifact"]]:
    """The results of each step, oldest first. What a step imported on its way is an input, and no result."""
    steps: dict[str, list[Artifact]] = {}
    for artifact in sorted(store.newest_first(), key=lambda artifact: artifact.provenance.get("created", "")):
        if not artifact.provenance.get("on_the_way"):
            steps.setdefault(artifact.step, []).append(artifact)
    return list(steps.values())
