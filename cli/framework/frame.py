"""The frame around every step: common options in, and a tracked run, a record and an exit status out."""

import inspect
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import typer

from traso.cli.framework import options, pipe
from traso.cli.framework.invocation import Invocation
from traso.cli.framework.startup import importing
from traso.cli.output import terminal
from traso.cli.output.terminal import Table
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.cli.framework.step import Step
else:
    # Commands name it only in annotations, and --help must not wait for its import of torch.
    Step = Any

GATE_NOT_MET = 3
# Each option's annotation and default.
_INPUTS: dict[str, dict[str, Any]] = {
    "model": {"model": (options.Model, None)},
    "data": {"data": (options.Data, None), "on_error": (options.OnError, "stop")},
    "strategy": {"strategy": (options.Strategy, None)},
    "detector": {"detector": (options.Detector, None)},
    "adversarial": {"adversarial": (options.Adversarial, None)},
}
_COMPUTING = {
    "limit": (options.Limit, None),
    "device": (options.Device, "auto"),
    "precision": (options.Precision, "auto"),
    "batch_size": (options.BatchSize, None),
    "compiled": (options.Compile, None),
}
_WRITING = {"pipe": (options.Pipe, None), "out": (options.Out, None)}
_ALWAYS = {
    "trust": (options.Trust, None),
    "seed": (options.Seed, 0),
    "store": (options.StoreFolder, options.DEFAULT_STORE),
    "as_json": (options.Json, False),
    "quiet": (options.Quiet, False),
    "experiment": (options.Experiment, None),
    "tag": (options.Tag, None),
    "no_track": (options.NoTrack, False),
}
Body = Callable[..., "Outcome | None"]


@dataclass(frozen=True)
class Outcome:
    metrics: Mapping[str, float | None]
    tables: Sequence[Table]
    unmet_gates: Sequence[str] = ()
    undecided_gates: Sequence[str] = ()  # for want of images, which is the input's fault and not the model's


def step_command(
    name: str, *, writes: str | None, takes: Sequence[str] = (), shared: bool = False
) -> Callable[[Body], Callable[..., None]]:
    """Make a command of `body(step, **its own options)`. `takes` are the options that name its inputs.

    A body that `writes` no artifact has its own `--out`, and its own argument, which may be `-`.
    Under torchrun every process runs a `shared` body, and all but the leader return None once they have helped.
    """
    common: dict[str, Any] = {key: entry for kind in takes for key, entry in _INPUTS[kind].items()}
    common |= (_COMPUTING if takes else {}) | (_WRITING if writes else {}) | _ALWAYS

    def wrap(body: Body) -> Callable[..., None]:
        def command(context: typer.Context, **values: Any) -> None:
            if values.get("pipe") not in (None, "-"):
                raise InputError(
                    f"Unexpected argument {values['pipe']!r}. Name inputs with options such as --model, or use '-'."
                )
            own = {key: value for key, value in values.items() if key not in common}
            _run(Invocation.of(name, writes, context, values), lambda step: body(step, **own), shared)

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter("context", kind, annotation=typer.Context)]
        parameters += [p.replace(kind=kind) for p in list(inspect.signature(body).parameters.values())[1:]]
        parameters += [inspect.Parameter(key, kind, default=d, annotation=a) for key, (a, d) in common.items()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = body.__doc__
        terminal.options.update(command.__annotations__)
        return command

    return wrap


def _run(asked: Invocation, body: Callable[[Step], Outcome | None], shared: bool) -> None:
    # Before the pipe is read, so that it happens while the step before is still at work.
    with importing():
        from traso.cli.framework.step import Step
        from traso.runtime.allocator import keeping_freed_memory
        from traso.runtime.devices import choose_device
        from traso.runtime.team import Team, launched_team

    values = asked.values
    with keeping_freed_memory(), launched_team(choose_device(values.get("device", "cpu"))) as team:
        if not (shared or team.is_main_process):
            return
        team = team if shared else Team()
        piped = team.broadcast(pipe.read_record() if team.is_main_process and asked.reads_pipe else pipe.Record())
        # Whatever a model or a library prints must not reach the next step.
        with (
            terminal.reporting(quiet=values["quiet"], silent=not team.is_main_process) as progress,
            redirect_stdout(sys.stderr),
        ):
            step = Step(asked.after(piped), piped.artifacts, progress, team)
            with step.running():
                started = time.perf_counter()
                if (outcome := body(step)) is None:
                    return
                metrics = {**outcome.metrics, "seconds": round(time.perf_counter() - started, 3)}
                step.tracker.log_metrics(metrics, step.last_epoch)
    _report(step, metrics, outcome)


def _report(step: Step, metrics: Mapping[str, float | None], outcome: Outcome) -> None:
    asked, written = step.asked, [(artifact.kind, artifact.path) for artifact in step.outputs]
    outputs = [path for _, path in written] if asked.writes else step.files
    record: dict[str, Any] = {"command": asked.command, "run_id": step.tracker.run_id}
    record["outputs"] = list(map(str, outputs))
    record |= {"artifacts": pipe.artifact_paths(step.artifact_paths()), "metrics": metrics}
    record |= {key: value for key, value in (("experiment", asked.experiment), ("tags", asked.tags)) if value}
    files = [("folder" if path.is_dir() else "file", path) for path in step.files]
    pipe.emit(record, [*outcome.tables, Table("Wrote", ["", ""], [*written, *files])], as_json=asked.values["as_json"])
    for gate in outcome.unmet_gates:
        terminal.say(f"gate not met: {gate}")
    if outcome.unmet_gates:
        raise typer.Exit(GATE_NOT_MET)
    if outcome.undecided_gates:
        raise InputError(" ".join(outcome.undecided_gates))
