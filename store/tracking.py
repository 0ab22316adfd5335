"""One MLflow run a step."""

import logging
import math
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from traso.errors import blame_input, first_line
from traso.store.artifact import Artifact
from traso.store.digest import flattened, to_json

log = logging.getLogger(__name__)
EXPERIMENT = "traso"
# Read by MLflow when it is imported. A user's own values stand.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    # By default a dead server is tried for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "4",
}


class Tracker:
    """Logs nothing until a run has begun. After that a failure costs the record, and never the work."""

    def __init__(self) -> None:
        self.run_id: str | None = None
        self._client: Any = None
        self._experiment = ""
        self._warned = False

    def connect(self, store_root: Path) -> None:
        for key, value in _ENVIRONMENT.items():
            os.environ.setdefault(key, value)
        from mlflow import MlflowClient
        from sqlalchemy import URL

        database, server = store_root / "mlflow.db", os.environ.get("MLFLOW_TRACKING_URI")
        where = "MLFLOW_TRACKING_URI" if server else database
        # MLflow takes no lock when it creates its tables, and the stages of a pipe start together.
        with (
            blame_input(f"Cannot track in {where}", "Fix that, or use --no-track."),
            FileLock(store_root / "mlflow.lock"),
        ):
            client = MlflowClient(server or URL.create("sqlite", database=str(database)).render_as_string())
            experiment = client.get_experiment_by_name(EXPERIMENT)
            location = None if server else (store_root / "mlruns").as_uri()
            self._experiment = (
                experiment.experiment_id if experiment else client.create_experiment(EXPERIMENT, location)
            )
        self._client = client

    def begin(self, command: str, parameters: Mapping[str, Any], earlier_run: str | None = None) -> None:
        """Start a run, or go on with an earlier one if it is still there."""
        if self._client is None:
            return
        with suppress(Exception):
            if earlier_run:
                self._client.update_run(earlier_run, status="RUNNING")
                self.run_id = earlier_run
                return
        with blame_input("Cannot start an MLflow run", "Fix that, or use --no-track."):
            run = self._client.create_run(self._experiment, tags={"traso.command": command}, run_name=command)
        self.run_id = run.info.run_id
        self.log_parameters(parameters)

    def log_parameters(self, parameters: Mapping[str, Any]) -> None:
        if self.run_id is None:
            return
        from mlflow.entities import Param

        entries = [Param(_key(key), str(value)[:6000]) for key, value in flattened(parameters) if value is not None]
        with self._forgiving():
            self._client.log_batch(self.run_id, params=entries)

    def log_metrics(self, metrics: Mapping[str, float | None], step: int = 0) -> None:
        if self.run_id is None:
            return
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        known = {key: float(value) for key, value in metrics.items() if value is not None and math.isfinite(value)}
        with self._forgiving():
            self._client.log_batch(self.run_id, [Metric(_key(key), value, now, step) for key, value in known.items()])

    def log_lineage(self, inputs: Sequence[Artifact], outputs: Sequence[Artifact]) -> None:
        if self.run_id is None:
            return
        from mlflow.entities import Dataset, DatasetInput, InputTag

        def entry(artifact: Artifact) -> DatasetInput:
            source = to_json({"uri": str(artifact.path)})
            dataset = Dataset(artifact.name, artifact.digest[:32], "local", source)
            return DatasetInput(dataset, [InputTag("mlflow.data.context", artifact.kind)])

        with self._forgiving():
            self._client.log_inputs(self.run_id, [entry(artifact) for artifact in inputs])
            self._client.set_tag(self.run_id, "traso.outputs", " ".join(a.name for a in outputs)[:5000])

    def end(self, status: str) -> None:
        if self.run_id is not None:
            with self._forgiving():
                self._client.set_terminated(self.run_id, status)

    def mark_killed(self, run_id: str) -> None:
        # The run may belong to another server, or have been deleted.
        with suppress(Exception):
            if self._client.get_run(run_id).info.status == "RUNNING":
                self._client.set_terminated(run_id, "KILLED")

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                log.warning("Tracking failed (%s). The work goes on, and its artifacts are kept.", first_line(error))
            self._warned = True


def _key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]
