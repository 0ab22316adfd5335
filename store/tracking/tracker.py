"""One MLflow run a step."""

import ast
import hashlib
import logging
import math
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from traso.errors import InputError
from traso.store.hdf5 import Artifact
from traso.store.hdf5.digest import flattened, to_json
from traso.store.tracking import accuracy_view, mlflow_link
from traso.store.tracking.mlflow_database import database_uri
from traso.store.tracking.paths import file_names, without_folders

log = logging.getLogger(__name__)
EXPERIMENT = "traso"
STEP_TAG, OUTPUTS_TAG = "traso.step", "traso.outputs"
# A server that hangs costs seconds a call, so it is left alone for a while.
_SECONDS_OF_REST = 600
# Without the kind, MLflow's interface would show its pages for language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", accuracy_view.TAG: accuracy_view.saved_view()}
Metrics = Mapping[str, float | None]


class DeletedExperimentError(InputError):
    """The experiment was deleted. MLflow keeps its name, and takes no run for it."""


class Tracker:
    """Logs a step's run to MLflow. Once the run has begun, a failure costs the record, and never the work.

    A server gets the names of files, and none of their folders.
    """

    def __init__(self, store_root: Path, draft: Callable[[], Path]) -> None:
        self.run_id: str | None = None
        self.client: Any = None
        self.is_whole = True
        self._root, self._draft = store_root, draft
        self._experiment, self._resting_until = "", 0.0
        self._known_parameters: set[str] = set()

    @property
    def is_remote(self) -> bool:
        """Whether the runs leave the store."""
        return bool(mlflow_link.server())

    def connect(self, experiment: str | None = None) -> str:
        """Choose the experiment that runs go to, and return its id."""
        name = experiment or EXPERIMENT
        with mlflow_link.blame_tracking(self._root):
            found = self._get_or_create(name)
            # MLflow keeps an experiment's absolute path, and has no call to change it.
            if mlflow_link.is_left_behind(found.artifact_location, self._root):
                found = self._get_or_create(f"{name} (in {_text(self._root.resolve())[-200:]})")
        self._experiment = found.experiment_id
        return self._experiment

    def begin(
        self, step: str, command: str, tags: Mapping[str, str], earlier_run: str | None = None, at: float | None = None
    ) -> None:
        """Start a run, or go on with an earlier one if it is still there."""
        if self.client is None:
            return
        self.is_whole, self._resting_until, self._known_parameters = True, 0.0, set()
        with suppress(Exception):
            if earlier_run:
                self.client.set_tag(earlier_run, STEP_TAG, step)
                self.client.update_run(earlier_run, status="RUNNING")
                self.run_id = earlier_run
                return
        with mlflow_link.blame_tracking(self._root):
            tags = {**tags, "traso.command": command, STEP_TAG: step}
            self.run_id = self.client.create_run(self._experiment, _milliseconds(at), tags, command).info.run_id

    def go_on_with(self, run: Any) -> None:
        self.run_id, self.is_whole, self._resting_until = run.info.run_id, True, 0.0
        # MLflow refuses another value for any of these.
        self._known_parameters = set(run.data.params)

    def rename(self, title: str) -> None:
        title = without_folders(title) if self.is_remote else title
        self._try(lambda: self.client.update_run(self.run_id, name=_text(title)[:200]))

    def log_options(self, options: Mapping[str, str]) -> None:
        """Log options as an artifact records them, where a list is one text."""
        self.log_parameters({key: _as_list(text) or text for key, text in options.items()})

    def log_parameters(self, parameters: Mapping[str, Any]) -> None:
        def add() -> None:
            found = _parameters(file_names(parameters) if self.is_remote else parameters)
            self.client.log_batch(self.run_id, params=[p for p in found if p.key not in self._known_parameters])

        self._try(add)

    def log_metrics(self, metrics: Metrics, step: int = 0) -> None:
        self.log_curves({step: metrics})

    def log_curves(self, steps: Mapping[int, Metrics]) -> None:
        self._try(lambda: self.client.log_batch(self.run_id, _metrics(steps)))

    def logged_steps(self, key: str) -> set[int]:
        found: set[int] = set()
        self._try(lambda: found.update(point.step for point in self.client.get_metric_history(self.run_id, key)))
        return found

    def log_file(self, path: Path) -> None:
        self._upload(lambda: self.client.log_artifact(self.run_id, str(path)))

    def log_text(self, name: str, write: Callable[[], str]) -> None:
        """Log a text as a file. It is written only if there is a run to take it."""
        self._upload(lambda: self.client.log_text(self.run_id, _text(write()), name))

    def log_figures(self, figures: Callable[[], Iterator[tuple[str, Any]]]) -> None:
        """Log figures by name. They are drawn only if there is a run to take them."""
        self._upload(lambda: [self.client.log_figure(self.run_id, drawn, f"{name}.png") for name, drawn in figures()])

    def log_children(self, children: Mapping[str, tuple[Mapping[str, Any], Mapping[int, Metrics]]]) -> None:
        """Log finished child runs by name, each with its parameters and curves. None is made twice."""

        def add() -> None:
            parent, experiment = {"mlflow.parentRunId": self.run_id}, self._run().info.experiment_id
            known = {run.info.run_name: run for run in self.runs([experiment], "mlflow.parentRunId", str(self.run_id))}
            for name, (parameters, curves) in children.items():
                run = known.get(name) or self.client.create_run(experiment, tags=parent, run_name=name)
                if run.info.status != "FINISHED":
                    self.client.log_batch(run.info.run_id, _metrics(curves), _parameters(parameters))
                    self.client.set_terminated(run.info.run_id)

        self._try(add)

    def log_lineage(self, inputs: Sequence[Artifact], outputs: Sequence[Artifact]) -> None:
        """Log the inputs and, if the record is whole, the outputs: `sync` fills in a run that lacks them."""

        def add() -> None:
            from mlflow.entities import Dataset, DatasetInput, InputTag

            sources = [to_json({"uri": a.path.name if self.is_remote else str(a.path)}) for a in inputs]
            datasets = [Dataset(a.name, a.digest[:32], "local", uri) for a, uri in zip(inputs, sources, strict=True)]
            kinds = [[InputTag("mlflow.data.context", artifact.kind)] for artifact in inputs]
            self.client.log_inputs(self.run_id, list(map(DatasetInput, datasets, kinds, strict=True)))
            if self.is_whole:
                self.client.set_tag(self.run_id, OUTPUTS_TAG, " ".join(a.name for a in outputs)[:5000])

        self._try(add)

    def end(self, status: str, at: float | None = None) -> bool:
        """End the run, and return whether MLflow now knows."""
        self._resting_until = 0.0
        return self._try(lambda: self.client.set_terminated(self.run_id, status, _milliseconds(at)))

    def settle(self, experiment: str, step: str, status: str) -> bool:
        """End the run of a step that could not do so itself, with those under it. Returns whether that is done."""
        if not mlflow_link.server() and not (self._root / "mlflow.db").exists():
            return True
        with suppress(Exception), mlflow_link.first_contact():
            self._open()
            for run in self.runs([experiment], STEP_TAG, step):
                for each in (*self.runs([experiment], "mlflow.parentRunId", run.info.run_id), run):
                    if (each.info.status, each.info.lifecycle_stage) == ("RUNNING", "active"):
                        self.client.set_terminated(each.info.run_id, status if each is run else "KILLED")
            return True
        return False

    def all_runs(self) -> list[Any]:
        """List the runs of all steps, in every experiment, deleted or not."""
        with mlflow_link.blame_tracking(self._root):
            with mlflow_link.first_contact():
                experiments = [found.experiment_id for found in _search(self._open().search_experiments)]
            return list(self.runs(experiments, "traso.command", "%"))

    def prepare_interface(self, experiment_id: str) -> str:
        """Give an experiment of an earlier release the tags that it lacks, and return its name."""
        with mlflow_link.blame_tracking(self._root):
            found = self._open().get_experiment(experiment_id)
            for key in _EXPERIMENT_TAGS.keys() - found.tags.keys():
                self.client.set_experiment_tag(experiment_id, key, _EXPERIMENT_TAGS[key])
        return found.name

    def runs(self, experiments: Sequence[str], tag: str, pattern: str) -> Iterator[Any]:
        """Find runs by a tag, deleted or not. `pattern` is traso's own, and never a user's text."""
        return _search(self.client.search_runs, list(experiments), f"tags.`{tag}` LIKE '{pattern}'")

    def _open(self) -> Any:
        self.client = self.client or mlflow_link.open_client(self._root, self._draft)
        return self.client

    def _get_or_create(self, name: str) -> Any:
        with mlflow_link.first_contact():
            found = self._open().get_experiment_by_name(name)
        if not found:
            try:
                self.client.create_experiment(name, mlflow_link.files_location(self._root), _EXPERIMENT_TAGS)
            except Exception as error:
                # Another job has just made it.
                if getattr(error, "error_code", "") != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self.client.get_experiment_by_name(name)
        if found.lifecycle_stage == "active":
            return found
        command = f"`mlflow experiments restore --experiment-id {found.experiment_id}`"
        if not self.is_remote:
            command += f" with MLFLOW_TRACKING_URI={database_uri(self._root / 'mlflow.db')}"
        raise DeletedExperimentError(
            f"The MLflow experiment {name!r} was deleted, and MLflow still holds its name. "
            f"Give --experiment another, or bring it back by running {command}"
        )

    def _upload(self, call: Callable[[], object]) -> None:
        """Log files, unless the run began before the store was moved, and so would write to its old place."""
        self._try(lambda: mlflow_link.is_left_behind(self._run().info.artifact_uri, self._root) or call())

    def _run(self) -> Any:
        return self.client.get_run(self.run_id)

    def _try(self, call: Callable[[], object]) -> bool:
        if self.run_id is None or time.monotonic() < self._resting_until:
            return False
        started = time.monotonic()
        try:
            call()
        except Exception as error:
            if self.is_whole:
                message = "Tracking failed (%s). The work is kept, and `traso sync` completes the record later."
                log.warning(message, mlflow_link.reason(error))
            self.is_whole = False
            if time.monotonic() - started > 1:
                self._resting_until = started + _SECONDS_OF_REST
            return False
        return True


def _search(search: Callable[..., Any], *query: object) -> Iterator[Any]:
    """Yield all pages of one of MLflow's searches, with what was deleted."""
    from mlflow.entities import ViewType

    yield from (page := search(*query, ViewType.ALL))
    while page.token:
        yield from (page := search(*query, ViewType.ALL, page_token=page.token))


def _parameters(parameters: Mapping[str, Any]) -> list[Any]:
    from mlflow.entities import Param

    values: dict[str, str] = {}
    for name, value in flattened(parameters):
        if value is not None:
            values[_hashed_key(name) if _key(name) in values else _key(name)] = _text(value)[:6000]
    return [Param(key, value) for key, value in values.items()]


def _as_list(text: str) -> list[str] | None:
    """Parse the texts of an option that was repeated."""
    if not text.startswith("["):
        return None
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        found = ast.literal_eval(re.sub(r"\b(?:Posix|Windows)Path\(", "(", text))
        return list(map(str, found)) if isinstance(found, list) else None
    return None


def _metrics(steps: Mapping[int, Metrics]) -> list[Any]:
    from mlflow.entities import Metric

    return [
        Metric(_key(key), float(value), _milliseconds(), step)
        for step, metrics in steps.items()
        for key, value in metrics.items()
        if value is not None and math.isfinite(value)
    ]


def _milliseconds(seconds: float | None = None) -> int:
    return int(1000 * (seconds or time.time()))


def _key(name: str) -> str:
    """Make a name into a key that MLflow takes: few signs, 250 in all, and a plain relative path."""
    key = re.sub(r"[^\w./ -]", "_", name)
    is_plain = posixpath.normpath(key) == key and not key.startswith((".", "/"))
    return key if is_plain and len(key) <= 250 else _hashed_key(name)


def _hashed_key(name: str) -> str:
    ending = hashlib.sha256(_text(name).encode()).hexdigest()[:8]
    return re.sub(r"^\.|[^\w. -]", "_", name)[:240] + f"-{ending}"


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
