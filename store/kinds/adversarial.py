"""The `adversarial` artifact."""

from collections.abc import Iterable

import numpy as np
import torch

from traso.attacks.methods import Attack
from traso.attacks.verify import Arrays
from traso.data.images import Images
from traso.evaluation.run import AdversarialSet
from traso.rates import Rate
from traso.runtime.collecting import Collected
from traso.store.hdf5.artifact import Artifact, RowsOnDisk
from traso.store.hdf5.writer import Writer
from traso.store.kinds.budgets import decode_budget, encode_budget


def write_adversarial(
    writer: Writer, attack: Attack, blocks: Iterable[Arrays], count: int
) -> tuple[Rate, float | None]:
    """Returns the success rate, and the median distance of the successes."""
    found = Collected(count)
    for block in blocks:
        for name, rows in block.items():
            writer.append(name, rows)
        found.add({key: block[key] for key in ("distance", "success", "attempted")})
    successes, attempts = found["distance"][found["success"]], int(found["attempted"].sum())
    rate, median = Rate(len(successes), attempts), float(successes.median()) if len(successes) else None
    writer.settings |= {"attack": attack.describe(), "budget": encode_budget(attack.budget)}
    writer.results |= {"n": count, "success_rate": rate.value, "median_distance": median}
    return rate, median


def read_adversarial(artifact: Artifact, model: Artifact) -> AdversarialSet:
    """As a set for `model`: one that was made on another model is a transfer attack, and is named so."""
    rows, index = RowsOnDisk(artifact.arrays["images"]), artifact.tensor("source_index")
    sources = index.numpy()
    images = Images(
        lambda wanted: rows[np.searchsorted(sources, wanted)],
        index,
        artifact.tensor("labels"),
        artifact.tensor("source_key"),
    )
    transfer = artifact.inputs["model"] != [model.digest]
    name = "transfer-" * transfer + artifact.settings["attack"]["name"]
    return AdversarialSet(name, decode_budget(artifact.settings["budget"]), images, transfer)


def starts_from(artifact: Artifact, stored: AdversarialSet, clean: Images) -> bool:
    """Whether the first examples lie at their recorded distances from these clean images."""
    first = stored.images[:8]
    examples, sources = first.read(), clean.at_rows(first.index).read()
    return examples.shape == sources.shape and torch.allclose(
        stored.budget.distance(examples, sources), artifact.tensor("distance")[:8], atol=1e-4
    )
