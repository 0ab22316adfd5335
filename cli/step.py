"""What a command's body works with: its inputs, a runtime, and a way to save."""

import platform
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from traso import __version__
from traso.callbacks import Journal, Progress
from traso.cli.inputs import Inputs
from traso.data.images import Images
from traso.errors import InputError
from traso.evaluation.reliability import warn_if_near_chance
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.team import Team
from traso.store.artifact import Artifact
from traso.store.catalog import Store, check_destination, copy_out
from traso.store.snapshots import Snapshot
from traso.store.tracking import Tracker
from traso.store.workspace import Workspace
from traso.store.writer import Writer

# What no longer belongs in the record once a step has made a new model or dataset.
_OUTDATED_BY = {
    "model": ("strategy", "adversarial", "detector", "detections", "evaluation", "sweep"),
    "dataset": ("adversarial", "detections", "evaluation", "sweep"),
}
# A set can serve another model, but no other data; a detector other data, but no other model.
_TIED_TO = {"adversarial": "dataset", "detector": "model"}


class Step:
    def __init__(
        self, command: str, values: Mapping[str, Any], piped: dict[str, list[Path]], progress: Progress, team: Team
    ) -> None:
        self.command, self.progress, self.team, self._values = command, progress, team, values
        self.seed: int = values["seed"]
        self.limit: int | None = values.get("limit")
        self.options = RuntimeOptions(
            values.get("device", "auto"),
            values.get("precision", "auto"),
            values.get("batch_size"),
            values.get("compiled"),
            team,
        )
        self.store, self.tracker = Store(values["store"]), Tracker()
        self.inputs = Inputs(self, values, piped)
        self.outputs: list[Artifact] = []
        self.inherited: dict[str, list[str]] = {}  # lineage of the outputs that is known only by its digests
        self.last_epoch = 0  # the MLflow step of the final metrics
        self._workspace = Workspace(self.store.root)

    @contextmanager
    def running(self, writes: str) -> Iterator[None]:
        """One MLflow run, which ends with the status that the step really had."""
        if out := self._values["out"]:
            check_destination(out, writes)
            named = [self._values.get(option) for option in ("model", "spec", "data", "source")]
            if out.resolve() in [Path(path).resolve() for path in named if path]:
                raise InputError(f"{out} is an input of this step, so it is left alone. Give --out another name.")
        with self._workspace:
            status = "FAILED"
            try:
                tracked = self.team.leads and not self._values["no_track"]
                if tracked:
                    self.tracker.connect(self.store.root)
                self._workspace.tidy(self.tracker.mark_killed if tracked else None)
                # A step that resumes must first find out which run it is.
                if not self._values.get("resume"):
                    self.begin()
                yield
                status = "FINISHED"
            except KeyboardInterrupt:
                status = "KILLED"
                raise
            finally:
                self.tracker.log_lineage(self.inputs.used, self.outputs)
                self.tracker.end(status)

    def begin(self, earlier_run: str | None = None) -> None:
        self.tracker.begin(self.command, self._values, earlier_run)
        if self.tracker.run_id:
            self._workspace.remember_run(self.tracker.run_id)

    def snapshot(self, *job: object) -> Snapshot:
        how = [self.seed, self.limit, self.options.precision]
        return self._workspace.snapshot([self.command, self._agreed_inputs(), *how, *job])

    def runtime(self, images: Images, *, labelled: bool = True) -> Runtime:
        runtime = Runtime(self.inputs.model, images, self.options)
        self._agreed_inputs()
        if labelled:
            warn_if_near_chance(runtime, images)
        return runtime

    def journal(self, runtime: Runtime, *job: object) -> AbstractContextManager[Journal]:
        """Lets the same command, on the same inputs, go on from where it was killed."""
        how = [repr(self.options), str(runtime.device), runtime.block_size, self.versions]
        return self._workspace.journal([self.command, self._agreed_inputs(), self.seed, how, *job])

    @cached_property
    def versions(self) -> dict[str, str]:
        libraries = ("torch", "numpy", "h5py", "pymoo", "pyautoattack", "torchattacks", "opencv-python-headless")
        return {"traso": __version__, "python": platform.python_version()} | {name: version(name) for name in libraries}

    def _agreed_inputs(self) -> list[str]:
        digests = [artifact.digest for artifact in self.inputs.used]
        if any(others != digests for others in self.team.gather(digests)):
            raise InputError("The processes found different inputs. Give every machine the same files or store.")
        return digests

    @contextmanager
    def writing(self, kind: str, inputs: Sequence[Artifact], saved: list[Artifact]) -> Iterator[Writer]:
        """Write an artifact into the store, whole or not at all, and add it to `saved`."""
        writer = Writer(self._workspace.draft())
        try:
            yield writer
            provenance = {"created": datetime.now(UTC).isoformat(), "command": self.command, "seed": self.seed}
            provenance |= {"arguments": sys.argv[1:], "versions": self.versions}
            digest = writer.finish(kind, inputs, self.tracker.run_id or "", provenance)
        finally:
            writer.close()
        saved.append(self.store.add(writer.path, kind, digest))

    @contextmanager
    def output(self, kind: str, *, label: str = "") -> Iterator[Writer]:
        """One of the step's results, made from all its inputs. `label` tells several apart in `--out`'s name."""
        with self.writing(kind, self.inputs.used, self.outputs) as writer:
            writer.inherited = self.inherited
            if "limit" in self._values:
                writer.settings |= {"seed": self.seed, "limit": self.limit}
            yield writer
        for source in self.inputs.used:
            if source.kind in ("model", "dataset"):
                self.store.adopt(source, self._workspace.draft())
        self.tracker.log_parameters({f"{kind}-{label}".rstrip("-"): writer.settings})
        out: Path | None = self._values["out"]
        if out is not None:
            suffix = re.sub(r"[^\w.-]", "-", f"-{label}") if label else ""
            self.outputs[-1] = copy_out(self.outputs[-1], out.with_stem(out.stem + suffix))

    def artifact_paths(self) -> dict[str, list[Path]]:
        """All that came in and went out, less what a new model or dataset has made obsolete."""
        by_kind: dict[str, dict[str, Path]] = {}
        outdated = {kind for made in self.outputs for kind in _OUTDATED_BY.get(made.kind, ())}
        came_in = [artifact for artifact in (*self.inputs.piped, *self.inputs.used) if artifact.kind not in outdated]
        used = {artifact.kind: [artifact.digest] for artifact in self.inputs.used}
        for artifact in (*came_in, *self.outputs):
            tied_to = _TIED_TO.get(artifact.kind, "")
            if tied_to in used and artifact.inputs.get(tied_to) != used[tied_to]:
                continue
            paths = by_kind.setdefault(artifact.kind, {})
            paths.pop(artifact.digest, None)
            paths[artifact.digest] = artifact.path
        return {kind: list(paths.values()) for kind, paths in by_kind.items()}
