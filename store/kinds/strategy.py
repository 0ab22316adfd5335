"""The `strategy` artifact: every generation of every search."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from traso.data.pixels import Array
from traso.search.strategy import FoundStrategy, Search, Strategy
from traso.store.hdf5.artifact import Artifact
from traso.store.hdf5.writer import Writer
from traso.store.kinds.budgets import decode_budget, encode_budget
from traso.threats.threat import Threat


def write_strategy(writer: Writer, searches: Sequence[Search], budget: Threat) -> None:
    for number, search in enumerate(searches):
        writer.put_all(f"searches/{number}/", {"population": search.population, "fitness": search.fitness})
    records = [
        {"epoch": s.epoch, "lr": s.lr, **asdict(s.best), "fitness": s.best_fitness, "evaluations": s.evaluations}
        | {"noise": s.noise}
        for s in searches
    ]
    writer.put_all("records/", {key: np.array([record[key] for record in records]) for key in records[0]})
    writer.settings["budget"] = encode_budget(budget)
    writer.results |= {key: value for key, value in records[-1].items() if key not in ("epoch", "lr")}


def read_strategy(artifact: Artifact, budget: Threat) -> Strategy:
    """The result of the last search. For another budget than its own, it is scaled in proportion."""
    eps, step_size, steps = (artifact.arrays[f"records/{key}"][-1] for key in ("eps", "step_size", "steps"))
    found = FoundStrategy(float(eps), float(step_size), round(float(steps)), decode_budget(artifact.settings["budget"]))
    return found.scaled_to(budget, artifact.name)


def read_searches(artifact: Artifact) -> list[tuple[dict[str, float], Array]]:
    """For each search its record, and the fitness of each generation's members, the fittest first."""
    records = {name: values.tolist() for name, values in artifact.group("records/").items()}
    return [
        ({name: values[number] for name, values in records.items()}, artifact.arrays[f"searches/{number}/fitness"][()])
        for number in range(len(records["eps"]))
    ]
