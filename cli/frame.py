"""The frame around every step: common options in, and a tracked run, a record and an exit status out."""

import inspect
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import typer

from traso.cli import options, pipe, terminal
from traso.cli.terminal import Table
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.cli.step import Step

GATE_NOT_MET = 3
# Each option's annotation and default.
_INPUTS = {
    "model": (options.Model, None),
    "data": (options.Data, None),
    "strategy": (options.Strategy, None),
    "detector": (options.Detector, None),
    "adversarial": (options.Adversarial, None),
}
_COMPUTING = {
    "limit": (options.Limit, None),
    "device": (options.Device, "auto"),
    "precision": (options.Precision, "auto"),
    "batch_size": (options.BatchSize, None),
    "compiled": (options.Compile, None),
}
_ALWAYS = {
    "pipe": (options.Pipe, None),
    "trust": (options.Trust, None),
    "seed": (options.Seed, 0),
    "out": (options.Out, None),
    "store": (options.StoreFolder, options.DEFAULT_STORE),
    "no_track": (options.NoTrack, False),
    "as_json": (options.Json, False),
    "quiet": (options.Quiet, False),
}


@dataclass(frozen=True)
class Outcome:
    metrics: Mapping[str, float | None]
    tables: Sequence[Table]
    unmet_gates: Sequence[str] = field(default_factory=list)


def step_command(
    name: str, *, writes: str, takes: Sequence[str] = (), shared: bool = False
) -> Callable[[Callable[..., Outcome | None]], Callable[..., None]]:
    """Make a command of `body(step, **its own options)`. `takes` are the options that name its inputs.

    Under torchrun every process runs a `shared` body, and all but the leader return None once they have helped.
    """
    common: dict[str, Any] = {kind: _INPUTS[kind] for kind in takes} | (_COMPUTING if takes else {}) | _ALWAYS

    def wrap(body: Callable[..., Outcome | None]) -> Callable[..., None]:
        def command(**values: Any) -> None:
            own = {key: value for key, value in values.items() if key not in common}
            _run(name, writes, lambda step: body(step, **own), values, shared)

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [p.replace(kind=kind) for p in list(inspect.signature(body).parameters.values())[1:]]
        parameters += [inspect.Parameter(key, kind, default=d, annotation=a) for key, (a, d) in common.items()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = body.__doc__
        return command

    return wrap


def _run(
    name: str, writes: str, body: Callable[["Step"], Outcome | None], values: dict[str, Any], shared: bool
) -> None:
    if values["pipe"] not in (None, "-"):
        raise InputError(
            f"Unexpected argument {values['pipe']!r}. Name inputs with options such as --model, or use '-'."
        )
    # Before the pipe is read, so that it happens while the step before is still at work.
    from traso.cli.step import Step
    from traso.runtime.allocator import keep_freed_memory
    from traso.runtime.devices import choose_device
    from traso.runtime.team import Team, launched_team

    keep_freed_memory()
    with launched_team(choose_device(values.get("device", "cpu"))) as team:
        if not (shared or team.leads):
            return
        team = team if shared else Team()
        reads_pipe = team.leads and "-" in (values["pipe"], values.get("spec"))
        piped = team.broadcast(pipe.read_record() if reads_pipe else {})
        # Whatever a model or a library prints must not reach the next step.
        with terminal.reporting(quiet=values["quiet"], silent=not team.leads) as progress, redirect_stdout(sys.stderr):
            step = Step(name, values, piped, progress, team)
            with step.running(writes):
                started = time.perf_counter()
                if (outcome := body(step)) is None:
                    return
                metrics = {**outcome.metrics, "seconds": round(time.perf_counter() - started, 3)}
                step.tracker.log_metrics(metrics, step.last_epoch)
    outputs = [str(artifact.path) for artifact in step.outputs]
    record = {"command": name, "run_id": step.tracker.run_id, "outputs": outputs}
    record_and_metrics = record | {"artifacts": pipe.artifact_paths(step.artifact_paths()), "metrics": metrics}
    written = Table("Wrote", ["", ""], [[artifact.kind, artifact.path] for artifact in step.outputs])
    pipe.emit(record_and_metrics, [*outcome.tables, written], as_json=values["as_json"])
    for gate in outcome.unmet_gates:
        terminal.say(f"gate not met: {gate}")
    if outcome.unmet_gates:
        raise typer.Exit(GATE_NOT_MET)
