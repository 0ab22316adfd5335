"""Which artifact an input means: its option, else the pipe, else the lineage, else the newest that fits."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from traso.errors import InputError
from traso.store.hdf5 import Artifact
from traso.store.workspace.catalog import Store

log = logging.getLogger(__name__)
OPTIONS = {
    "model": "model",
    "dataset": "data",
    "strategy": "strategy",
    "detector": "detector",
    "adversarial": "adversarial",
}
# Whose lineage is asked first.
_WITNESSES = ("detector", "adversarial", "model", "strategy")


class Resolver:
    """Finds a step's inputs. `named` has an entry, perhaps empty, for each kind that the command takes."""

    def __init__(
        self,
        store: Store,
        named: Mapping[str, list[str]],
        piped: Mapping[str, list[Path]],
        importers: Mapping[str, Callable[[str], Artifact]],
    ) -> None:
        self._store, self._named, self._importers = store, named, importers
        self.piped = [Artifact.open(path) for paths in piped.values() for path in paths]
        self._known: dict[str, list[Artifact]] = {}
        self.experiment: str | None = None  # to which a guess keeps

    def is_named(self, kind: str) -> bool:
        return bool(self._named.get(kind))

    def given(self, kind: str) -> list[Artifact]:
        """Return the artifacts from the option or the pipe. An optional input is never more than this."""
        if kind not in self._known:
            found = [self._find(kind, reference) for reference in self._named[kind]]
            found = found or [artifact for artifact in self.piped if artifact.kind == kind]
            self._known[kind] = list({artifact.digest: artifact for artifact in found}.values())
        return self._known[kind]

    def find(self, kind: str, reference: str | None) -> Artifact | None:
        """Return what some other option names, if it was given."""
        return None if reference is None else self._find(kind, reference)

    def name(self, artifact: Artifact) -> None:
        """Take an artifact as if its option had named it."""
        self._named, self._known[artifact.kind] = {**self._named, artifact.kind: [artifact.name]}, [artifact]

    def ignore(self, kind: str) -> None:
        """Disregard the pipe's artifacts of a kind, also as lineage of the other inputs."""
        self._known[kind] = []

    def inherited(self, kind: str) -> Artifact | None:
        """Return the given artifact, else the one that the other inputs were made from."""
        if self.given(kind):
            return self.given(kind)[-1]
        for witness in _WITNESSES:
            children = self.given(witness) if witness in self._named and witness != kind else []
            children = [child for child in children if kind in child.inputs]
            if len({child.inputs[kind][0] for child in children}) > 1:
                raise InputError(
                    f"The {witness} artifacts come from more than one {kind}. Say which, with --{OPTIONS[kind]}."
                )
            if children:
                if (found := self._store.ancestor(children[0], kind)) is None:
                    raise InputError(
                        f"{children[0].name} was made from {kind}-{children[0].inputs[kind][0][:16]}, which is not in "
                        f"{self._store.root}. Give it with --{OPTIONS[kind]}."
                    )
                self._known[kind] = [found]
                return found
        return None

    def required(self, kind: str, fits: Callable[[Artifact], bool]) -> Artifact:
        if found := self.inherited(kind):
            return found
        if os.environ.get("TRASO_NO_GUESS", "") not in ("", "0"):
            raise InputError(f"No {kind} was given, and TRASO_NO_GUESS is set. Give one with --{OPTIONS[kind]}.")
        if (found := next(filter(fits, self._candidates(kind)), None)) is None:
            where = f"in {self._store.root}" + (f" for the experiment {self.experiment!r}" if self.experiment else "")
            raise InputError(f"No {kind} was given, and none {where} fits. Give one with --{OPTIONS[kind]}.")
        self._store.check_all_read(f"is newer than any other {kind} that fits", after=found)
        log.warning("Using the newest %s that fits: %s.", kind, found.name)
        self._known[kind] = [found]
        return found

    def _candidates(self, kind: str) -> Iterator[Artifact]:
        """Yield the experiment's own artifacts, then those of none. Only data is taken from another."""
        if self.experiment:
            yield from self._store.of_experiment(self.experiment, kind)
        for artifact in self._store.newest_first(kind):
            if not self.experiment or kind == "dataset" or not artifact.provenance.get("experiment"):
                yield artifact

    def _find(self, kind: str, reference: str) -> Artifact:
        found = self._store.find(reference)
        if found is None and kind in self._importers:
            return self._importers[kind](reference)
        if found is None or found.kind != kind:
            problem = f"is of kind {found.kind}" if found else "is no artifact"
            raise InputError(
                f"--{OPTIONS[kind]} needs an artifact of kind {kind}, but {reference} {problem}. See `traso list`."
            )
        return found
