"""The kinds of artifact, and what each declares about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from traso.store.hdf5.layouts import Arrays, Layouts
from traso.store.hdf5.schema import Results, Schema

if TYPE_CHECKING:
    from traso.store.hdf5.artifact import Artifact

# Each kind's module, which defines `KIND`. It is imported on first use, so a command loads only the kinds it meets.
KINDS = {
    "dataset": "traso.store.kinds.dataset",
    "model": "traso.store.kinds.model",
    "strategy": "traso.store.kinds.strategy",
    "adversarial": "traso.store.kinds.adversarial",
    "detector": "traso.store.kinds.detector",
    "detections": "traso.store.kinds.detections",
    "evaluation": "traso.store.kinds.evaluation",
    "sweep": "traso.store.kinds.sweep",
}


@dataclass(frozen=True)
class Kind:
    """All that the store, the pipe and the tracker need to know about one kind of artifact."""

    # What a file must hold.
    layout: Callable[[Mapping[str, Any], Arrays], Layouts]
    settings: type[Schema] = Schema
    results: type[Schema] = Results
    required_inputs: tuple[str, ...] = ()

    # In a pipe and in the store.
    outdated_by: tuple[str, ...] = ("model", "dataset")  # it leaves the record when a step makes one of these
    tied_to: str = ""  # or when a step uses another artifact of this kind than it was made from
    several: bool = False  # the record lists all, and not only the last
    adopted: bool = False  # an input from elsewhere is copied into the store
    kept_with: str = ""  # `prune` keeps it for as long as an artifact of this kind from the same step

    # In `traso list` and in MLflow. `alone` is whether it is its step's only output.
    summary: tuple[str, ...] = ()  # paths of settings and results, such as "budget.eps"; else the first four results
    metrics: Callable[[Artifact, bool], Mapping[str, Any]] = lambda artifact, alone: artifact.numbers if alone else {}
    history: Callable[[Artifact], Arrays] = lambda artifact: {}  # metrics by epoch, "epoch" among them
    log: Callable[[Any, Artifact, bool], None] = lambda tracker, artifact, alone: None  # anything more for its run
    has_figures: Callable[[Artifact], bool] = lambda artifact: False  # matplotlib is imported only then


def kind_named(name: str) -> Kind:
    return import_module(KINDS[name]).KIND
