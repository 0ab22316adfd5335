"""What a step was asked to do, by its command line, traso.toml and the step before."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import typer

from traso.cli.framework.options import numbers
from traso.cli.framework.pipe import Record
from traso.errors import InputError, check_choice
from traso.sizes import format_size, parse_number

if TYPE_CHECKING:
    from traso.steps.request import Budgets


@dataclass(frozen=True)
class Invocation:
    command: str
    writes: str | None  # the kind of its result
    values: Mapping[str, Any]
    arguments: list[str]  # that would ask for the same with no traso.toml
    reads_pipe: bool
    from_file: set[str]  # the options that traso.toml set
    experiment: str | None
    tags: Mapping[str, str]

    @classmethod
    def of(cls, command: str, writes: str | None, context: typer.Context, values: Mapping[str, Any]) -> Invocation:
        positional, arguments, from_file = [], [], set()
        for parameter in context.command.params:
            name = str(parameter.name)
            if (source := getattr(context.get_parameter_source(name), "name", "DEFAULT")) == "DEFAULT":
                continue
            from_file |= {name} if source == "DEFAULT_MAP" else set()
            for value in values[name] if isinstance(values.get(name), list) else [values.get(name)]:
                if parameter.param_type_name == "argument":
                    positional.append(str(value))
                elif isinstance(value, bool):
                    arguments += parameter.opts[:1] if value else parameter.secondary_opts[:1]
                elif value is not None:
                    arguments += [parameter.opts[0], _typed(value)]
        check_choice(values.get("on_error", "stop"), ("stop", "skip"), "--on-error")
        words, reads_pipe = [command, *positional, *arguments], "-" in positional
        return cls(command, writes, values, words, reads_pipe, from_file, values["experiment"], _tags(values["tag"]))

    @property
    def skips_broken(self) -> bool:
        return self.values.get("on_error") == "skip"

    @property
    def budgets(self) -> Budgets:
        """The threats asked for. Either way to name one goes before the other way in traso.toml."""
        from traso.steps.request import Budgets

        values = dict(self.values)
        for typed, other in (({"threat"}, {"eps", "norm"}), ({"eps", "norm"}, {"threat"})):
            if any(self.values[name] not in (None, []) for name in typed - self.from_file):
                values |= dict.fromkeys(other & self.from_file)
        sizes = [eps] if isinstance(eps := values["eps"], float) else numbers(eps)
        return Budgets(sizes, values["norm"], values.get("quantize", False), values["threat"] or ())

    def after(self, piped: Record) -> Invocation:
        """Apply the step before: a pipe keeps its experiment and tags, and what is in it goes before a default."""
        values = dict(self.values)
        if "data" in self.from_file and "dataset" in piped.artifacts:
            values["data"] = None
        own = None if "experiment" in self.from_file else self.experiment
        experiment = own or piped.experiment or self.experiment
        return replace(self, values=values, experiment=experiment, tags={**piped.tags, **self.tags})


def _typed(value: object) -> str:
    return format_size(value) if isinstance(value, float) and parse_number(format_size(value)) == value else str(value)


def _tags(pairs: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in pairs or [] if not re.match(r"\w[\w. -]{0,200}(/\w[\w. -]{0,20})* *=", pair)]:
        raise InputError(f"Expected --tag KEY=VALUE, with a key of letters, digits and _ . - /; got {bad[0]!r}.")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs or [])}
