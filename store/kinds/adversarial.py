"""The `adversarial` artifact."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from traso.attacks.methods import Attack
from traso.data.dataset import MAX_CLASSES
from traso.data.images import Images
from traso.evaluation.run import AdversarialSet
from traso.rates import Rate, median_of
from traso.runtime.collecting import Collected
from traso.store.hdf5 import Arrays, Kind, Layouts, Writer, each, require_within
from traso.store.hdf5.artifact import Artifact, RowsOnDisk
from traso.store.hdf5.schema import Schema
from traso.store.kinds.budgets import StoredBudget, decode_budget, encode_budget


class StoredAttack(Schema):
    name: str


class _Settings(Schema):
    budget: StoredBudget
    attack: StoredAttack


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from {"images": "float32 n _ _ _", "distance": "float32 n", "targets": "?int n"}.items()
    yield "queries", "?int n"
    yield from each("bool n", "success", "attempted")
    yield from each("int n", "labels", "source_index", "source_key", "predictions")
    require_within(arrays, "labels", 0, MAX_CLASSES)
    require_within(arrays, "source_index", 0, 1 << 40, rising=True)


def _metrics(artifact: Artifact, alone: bool) -> dict[str, Any]:
    label = artifact.provenance.get("label") or artifact.settings["attack"]["name"]
    found = {"n": artifact.results.get("n"), f"success_rate/{label}": artifact.results.get("success_rate")}
    return found | query_metrics(artifact, label, alone)


def query_metrics(artifact: Artifact, label: str, alone: bool) -> dict[str, Any]:
    """The attacker of a set, and the median queries of its successes, if they were counted."""
    names = [f"median_queries/{label}", *(["median_queries"] if alone else [])] if "queries" in artifact.arrays else []
    attacker = decode_budget(artifact.settings["budget"]).attacker
    return attacker.metrics() | dict.fromkeys(names, artifact.results.get("median_queries"))


def write_adversarial(
    writer: Writer, attack: Attack, blocks: Iterable[Mapping[str, Tensor]], count: int
) -> tuple[Rate, float | None]:
    """Write the examples block by block. Returns the success rate, and the median distance of the successes."""
    found = Collected(count)
    for block in blocks:
        for name, rows in block.items():
            writer.append(name, rows)
        found.add({key: block[key] for key in ("distance", "success", "attempted", "queries") if key in block})
    successes, attempts = found["distance"][found["success"]], int(found["attempted"].sum())
    rate, median = Rate(len(successes), attempts), median_of(successes)
    writer.settings |= {"attack": attack.describe(), "budget": encode_budget(attack.budget)}
    writer.results |= {"n": count, "success_rate": rate.value, "median_distance": median}
    if "queries" in found:
        writer.results["median_queries"] = median_of(found["queries"][found["success"]])
    return rate, median


def read_adversarial(artifact: Artifact, model: Artifact) -> AdversarialSet:
    """Read the examples as a set for `model`. Those made on another model are a transfer attack, and are named so."""
    rows, index = RowsOnDisk(artifact.arrays["images"]), artifact.tensor("source_index")
    sources, labels, keys = index.numpy(), artifact.tensor("labels"), artifact.tensor("source_key")
    images = Images(lambda wanted: rows[np.searchsorted(sources, wanted)], index, labels, keys)
    transfer = artifact.inputs["model"] != [model.digest]
    name = ("transfer-" if transfer else "") + artifact.settings["attack"]["name"]
    queries = artifact.tensor("queries") if "queries" in artifact.arrays and not transfer else None
    return AdversarialSet(name, decode_budget(artifact.settings["budget"]), images, transfer, queries)


def starts_from(artifact: Artifact, stored: AdversarialSet, clean: Images) -> bool:
    """Whether the first examples lie at their recorded distances from these clean images."""
    first = stored.images[:8]
    examples, sources = first.read(), clean.at_rows(first.index).read()
    return examples.shape == sources.shape and torch.allclose(
        stored.budget.distance(examples, sources), artifact.tensor("distance")[:8], atol=1e-4
    )


KIND = Kind(
    _layout,
    _Settings,
    required_inputs=("model", "dataset"),
    tied_to="dataset",  # a set can serve another model, but no other data
    several=True,
    summary=("attack.name", "budget.norm", "budget.eps", "budget.access", "n", "success_rate"),
    metrics=_metrics,
)
