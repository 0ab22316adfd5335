"""What a command's body works with: its inputs, a runtime, and a way to save."""

import copy
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from traso import __version__
from traso.callbacks import Journal, Progress
from traso.cli.framework.inputs import Inputs
from traso.cli.framework.invocation import Invocation
from traso.cli.framework.model_import import import_command
from traso.cli.framework.startup import importing
from traso.cli.framework.syncing import log_model, log_outputs, training_of
from traso.cli.output.naming import labelled_path, model_name
from traso.data.images import Images
from traso.disk import check_space, check_writable
from traso.errors import InputError
from traso.models.examination import Examination
from traso.models.outputs import Reading
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.team import Team
from traso.steps.context import Context
from traso.store.hdf5 import Artifact, Writer
from traso.store.kinds.examinations import keep_examination
from traso.store.tracking.tracker import Tracker
from traso.store.versions import installed_versions
from traso.store.workspace.catalog import Store, check_destination, note_use
from traso.store.workspace.endings import Ending, Status, write_ending
from traso.store.workspace.scratch import Workspace
from traso.store.workspace.snapshots import Snapshot
from traso.training.pace import stopwatch


class Step(Context):
    """The context in which a command runs its step: tracked, resumable, and in a store."""

    options: RuntimeOptions

    def __init__(self, asked: Invocation, piped: dict[str, list[Path]], progress: Progress, team: Team) -> None:
        self.asked, self.team, values = asked, team, asked.values
        device, precision = (values.get(key, "auto") for key in ("device", "precision"))
        options = RuntimeOptions(device, precision, values.get("batch_size"), values.get("compiled"), team)
        super().__init__(values["seed"], options, progress, values.get("limit"))
        self.clock = stopwatch()
        self.store = Store(values["store"])
        self.workspace = Workspace(self.store.root)
        self.tracker = Tracker(self.store.root, self.workspace.draft)
        self.inputs = Inputs(asked, piped, self.store, progress, self.writing)
        self.outputs: list[Artifact] = []
        self.files: list[Path] = []  # what it wrote besides
        self.inherited: dict[str, list[str]] = {}  # lineage of the outputs that is known only by its digests
        self.last_epoch = 0  # the MLflow step of the final metrics
        self._out: Path | None = values["out"] if asked.writes else None
        self._title, self._started, self._journals = asked.command, _now(), ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the step as one MLflow run, which ends with the status that the step really had."""
        if self._out:
            check_destination(self._out, str(self.asked.writes))
            check_writable(self._out)
            self._refuse_input(self._out)
        with self.workspace:
            status: Status = "FAILED"
            try:
                self._open()
                with self._journals:
                    yield
                log_outputs(self.tracker, self.outputs, self.store)
                status = "FINISHED"
            except KeyboardInterrupt:
                status = "KILLED"
                raise
            finally:
                for source in self.inputs.used:
                    note_use(source)
                with suppress(OSError):
                    self._note_ending(status)
                self.workspace.close_run(status, self._end_run)

    def begin(self, earlier_run: str | None = None) -> None:
        self.tracker.begin(self.workspace.id, self.asked.command, self.asked.tags, earlier_run)
        if self.tracker.run_id != earlier_run:
            self.tracker.log_options(self._parameters)

    def name_run(self, detail: str) -> None:
        """Name the run by its command, its model and this. MLflow's table shows only the start."""
        models = [artifact for artifact in self.inputs.used if artifact.kind == "model"]
        if len(models) == 1:
            name = models[0].settings.get("name") or " ".join(reversed(model_name(models[0]).split(", ")))
            _, seed = training_of(models[0], self.store)
            detail = f"{name}: {detail}" if seed is None else f"{name}, seed {seed}: {detail}"
            # A step that makes a model logs that one, and MLflow takes no second value.
            if self.asked.writes != "model":
                log_model(self.tracker, models[0], self.store)
        self._title = f"{self.asked.command} {detail}"
        self.tracker.rename(self._title)

    def on(self, *artifacts: Artifact) -> Step:
        """Return this step with other inputs, for work that it does on the way."""
        other = copy.copy(self)
        other.inputs = Inputs(self.asked, {}, self.store, self.progress, self.writing)
        for artifact in artifacts:
            other.inputs.resolver.name(other.inputs.use(artifact))
        return other

    def reserve(self, result: int, meanwhile: int = 0) -> None:
        """Check, before the work, for room for a result of so many bytes, and for what it takes on the way."""
        strangers = [a for a in self.inputs.used if a.spec.adopted and not self.store.holds(a)]
        needs = [(self.store.root, result + meanwhile + sum(artifact.path.stat().st_size for artifact in strangers))]
        check_space(*needs, *([(self._out, result)] if self._out else []))

    def snapshot(self, *job: object) -> Snapshot:
        how = [self.seed, self.limit, self.options.precision]
        return self.workspace.snapshot([self.asked.command, self._agreed_inputs(), *how, *job])

    def runtime(self, model: nn.Module, images: Images, reading: Reading | None = None, classes: int = 0) -> Runtime:
        """Make the input model ready. If it could not be examined without data, it is now, and the store keeps that."""
        self.reserve(0)
        if reading is None and (card := self.inputs.model.card).reading is None:
            examination = Examination.of(model, images, classes)
            keep_examination(self.store.root, self.inputs.model_artifact, examination, self.workspace.draft())
            self.inputs.model.card = replace(card, reading=examination.reading)
        self._agreed_inputs()
        return super().runtime(model, images, reading)

    def journal(self, runtime: Runtime, *job: object) -> Journal:
        """Let the same command, on the same inputs, go on from where it was killed. It is kept until all is saved."""
        how = [repr(self.options), str(runtime.device), runtime.block_size, self.versions]
        key = [self.asked.command, self._agreed_inputs(), self.seed, how, *job]
        return self._journals.enter_context(self.workspace.journal(key))

    def spell(self, facts: Mapping[str, Any]) -> str:
        return import_command(self.inputs.model_artifact, facts)

    @cached_property
    def versions(self) -> dict[str, str]:
        libraries = ("torch", "numpy", "h5py", "pymoo", "pyautoattack", "torchattacks", "opencv-python-headless")
        return {"traso": __version__, "python": platform.python_version()} | installed_versions(libraries)

    @contextmanager
    def writing(
        self, kind: str, inputs: Sequence[Artifact], saved: list[Artifact], **provenance: Any
    ) -> Iterator[Writer]:
        """Write an artifact into the store, whole or not at all, and add it to `saved`."""
        # First, so that the store never holds a result without what it was made from.
        for source in inputs:
            if source.spec.adopted:
                self.store.adopt(source, self.workspace.draft())
        writer = Writer(self.workspace.draft())
        try:
            yield writer
            made = {"created": _now(), "command": self.asked.command, "seed": self.seed, "versions": self.versions}
            made["experiment"] = self.asked.experiment
            digest = writer.finish(kind, inputs, self.tracker.run_id or "", made | provenance)
        except BaseException:
            writer.abandon()
            raise
        saved.append(self.store.add(writer.path, kind, digest))

    @contextmanager
    def output(self, kind: str, *, label: str = "") -> Iterator[Writer]:
        """Write one of the step's results, made from all its inputs. `label` tells several apart in `--out`'s name."""
        asked = self.asked
        run = {"step": self.workspace.id, "started": self._started, "title": self._title, "label": label}
        run |= {"arguments": asked.arguments, "options": self._parameters}  # type: ignore[dict-item]
        with self.writing(kind, self.inputs.used, self.outputs, **run, tags=asked.tags) as writer:
            writer.inherited = self.inherited
            if "limit" in asked.values:
                writer.settings |= {"seed": self.seed, "limit": self.limit}
            yield writer
        self._note_ending("KILLED")
        if self._out:
            check_destination(path := labelled_path(self._out, label), kind)
            with self.workspace.publishing(path) as draft:
                shutil.copyfile(self.outputs[-1].path, draft)
            self.outputs[-1] = Artifact.open(path)

    @contextmanager
    def file(self, path: Path) -> Iterator[Path]:
        """Write a file or a folder for the user, whole or not at all."""
        with self.workspace.publishing(path) as draft:
            yield draft
        self.files.append(path.absolute())

    def artifact_paths(self) -> dict[str, list[Path]]:
        """List all that came in and went out, less what a new model or dataset has made obsolete."""
        by_kind: dict[str, dict[str, Path]] = {}
        made = {artifact.kind for artifact in self.outputs}
        came_in = [a for a in (*self.inputs.piped, *self.inputs.used) if made.isdisjoint(a.spec.outdated_by)]
        used = {artifact.kind: [artifact.digest] for artifact in self.inputs.used}
        for artifact in (*came_in, *self.outputs):
            tied_to = artifact.spec.tied_to
            if tied_to in used and artifact.inputs.get(tied_to) != used[tied_to]:
                continue
            paths = by_kind.setdefault(artifact.kind, {})
            paths.pop(artifact.digest, None)
            paths[artifact.digest] = artifact.path
        return {kind: list(paths.values()) for kind, paths in by_kind.items()}

    @property
    def _parameters(self) -> dict[str, str]:
        return {key: str(value) for key, value in self.asked.values.items() if value is not None}

    def _open(self) -> None:
        tracked = self.team.is_main_process and not self.asked.values["no_track"]
        # Before anything is written: what a killed step left may be what fills the disk.
        self.workspace.tidy(None)
        check_space((self.store.root, 0))
        if tracked:
            with importing():
                self.workspace.open_run(self.tracker.connect(self.asked.experiment), self.workspace.id, "KILLED")
            self.workspace.tidy(self.tracker.settle)
        # A step that resumes must first find out which run it is.
        if not self.asked.values.get("resume"):
            self.begin()

    def _note_ending(self, status: Status) -> None:
        if self.outputs:
            ending = Ending(experiment=self.asked.experiment, outputs=[a.name for a in self.outputs], status=status)
            write_ending(self.store.root, self.workspace.id, ending, self.workspace.draft())

    def _end_run(self, status: str) -> bool:
        self.tracker.log_lineage(self.inputs.used, self.outputs)
        # A run may have been made just as Ctrl-C came, before its id was known. The next command looks for it.
        return self.tracker.end(status)

    def _refuse_input(self, out: Path) -> None:
        values = (value for key, value in self.asked.values.items() if key != "out")
        named = [path for value in values for path in (value if isinstance(value, list) else [value])]
        named += [artifact.path for artifact in self.inputs.piped]
        if out.exists() and out.resolve() in [Path(path).resolve() for path in named if isinstance(path, str | Path)]:
            raise InputError(f"{out} is an input of this step, so it is left alone. Give --out another name.")

    def _agreed_inputs(self) -> list[str]:
        digests = [artifact.digest for artifact in self.inputs.used]
        if any(others != digests for others in self.team.gather(digests)):
            raise InputError("The processes found different inputs. Give every machine the same files or store.")
        return digests


def _now() -> str:
    return datetime.now(UTC).isoformat()
