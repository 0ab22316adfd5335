"""The `strategy` artifact: every generation of every search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from traso.data.pixels import Array
from traso.search.strategy import FoundStrategy, Search
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each, require, under
from traso.store.hdf5.schema import Schema
from traso.store.kinds.budgets import StoredBudget, decode_budget, encode_budget
from traso.store.tracking.tracker import Metrics, Tracker
from traso.threats import Threat


class _Settings(Schema):
    budget: StoredBudget


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    needed = ("epoch", "eps", "step_size", "steps", "fitness")
    yield from each("number searches", *(f"records/{name}" for name in needed), *under(arrays, "records"))
    for name, most in (("eps", 1e30), ("step_size", 1e30), ("steps", 1e6)):
        require(((values := arrays[f"records/{name}"][()]) > 0).all() and (values < most).all(), f"records/{name}")
    if (name := "records/noise_size") in arrays:
        require(((values := arrays[name][()]) >= 0).all() and (values < 1e30).all(), name)
    for n in range(len(arrays["records/eps"])):
        yield f"searches/{n}/population", f"float g{n} p{n} 3"
        yield f"searches/{n}/fitness", f"float g{n} p{n}"


def write_strategy(writer: Writer, searches: Sequence[Search], budget: Threat) -> None:
    for number, search in enumerate(searches):
        arrays = {"population": search.population[..., :3], "fitness": search.fitness}
        noise = {"noise_size": search.population[..., 3]} if search.population.shape[2] > 3 else {}
        writer.put_all(f"searches/{number}/", arrays | noise)
    records = [
        {"epoch": s.epoch, "lr": s.lr, "eps": s.best.eps, "step_size": s.best.step_size, "steps": s.best.steps}
        | {"fitness": s.best_fitness, "evaluations": s.evaluations, "noise": s.noise}
        | ({"noise_size": s.best.noise_size} if s.population.shape[2] > 3 else {})
        for s in searches
    ]
    writer.put_all("records/", {key: np.array([record[key] for record in records]) for key in records[0]})
    writer.settings["budget"] = encode_budget(budget)
    writer.results |= {key: value for key, value in records[-1].items() if key not in ("epoch", "lr")}


def read_strategy(artifact: Artifact) -> FoundStrategy:
    """Read the result of the last search."""
    eps, step_size, steps = (artifact.arrays[f"records/{key}"][-1] for key in ("eps", "step_size", "steps"))
    noise_size = float(artifact.arrays["records/noise_size"][-1]) if "records/noise_size" in artifact.arrays else 0.0
    budget = decode_budget(artifact.settings["budget"])
    return FoundStrategy(float(eps), float(step_size), round(float(steps)), budget, noise_size=noise_size)


def read_searches(artifact: Artifact) -> list[tuple[dict[str, float], Array]]:
    """For each search its record, and the fitness of each generation's members, the fittest first."""
    records = {name: values.tolist() for name, values in artifact.group("records/").items()}
    return [
        ({name: values[number] for name, values in records.items()}, artifact.arrays[f"searches/{number}/fitness"][()])
        for number in range(len(records["eps"]))
    ]


def _log_searches(tracker: Tracker, strategy: Artifact, alone: bool) -> None:
    """Log each search's curves. Those of a training run become child runs."""
    children: dict[str, tuple[dict[str, Any], dict[int, Metrics]]] = {}
    for record, fitness in read_searches(strategy):
        curves = {n: {"search/best": row[0], "search/mean": row.mean()} for n, row in enumerate(fitness)}
        given = {key: record.pop(key, None) for key in ("epoch", "lr")}
        if not alone:
            curves[len(fitness) - 1] |= record
            children[f"search after {given['epoch'] or 0:.4g} epochs"] = (given, dict(curves))
        elif not tracker.logged_steps("search/best"):
            tracker.log_curves(curves)
    if children:
        tracker.log_children(children)


KIND = Kind(
    _layout,
    _Settings,
    outdated_by=("model",),
    kept_with="model",
    summary=("eps", "step_size", "steps"),
    log=_log_searches,
    has_figures=lambda artifact: True,
)
