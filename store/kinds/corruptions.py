"""The part of an evaluation that holds its answers under the common corruptions."""

from collections.abc import Mapping
from typing import Any

from traso.corruptions.table import CORRUPTIONS, SEVERITIES
from traso.evaluation.corruptions import CorruptionResult
from traso.store.hdf5 import Arrays, Artifact, Layouts, Writer, require
from traso.store.hdf5.schema import Schema

_SEVERITIES, _PREDICTIONS = "corruptions/severities", "corruptions/predictions"


class StoredCorruptions(Schema):
    kinds: list[str]
    seed: int


def corruptions_layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    if not (facts := settings.get("corruptions")):
        return
    require(facts["kinds"] == list(CORRUPTIONS), "corruptions.kinds")
    yield from {
        _SEVERITIES: f"byte n {len(CORRUPTIONS)} tries",
        _PREDICTIONS: f"int n {len(CORRUPTIONS)} tries",
    }.items()
    severities = arrays[_SEVERITIES][()]
    # Each image meets every severity equally often.
    share = severities[0].size / len(SEVERITIES)
    require(all(((severities == own).sum((1, 2)) == share).all() for own in SEVERITIES), _SEVERITIES)


def write_corruptions(writer: Writer, result: CorruptionResult | None) -> None:
    if result:
        writer.put_all("", {_SEVERITIES: result.severities, _PREDICTIONS: result.predictions})
        writer.settings["corruptions"] = {"kinds": list(CORRUPTIONS), "seed": result.seed}


def read_corruptions(evaluation: Artifact) -> CorruptionResult | None:
    if not (facts := evaluation.settings.get("corruptions")):
        return None
    labels, severities, predictions = map(evaluation.tensor, ("labels", _SEVERITIES, _PREDICTIONS))
    return CorruptionResult(labels, severities, predictions, facts["seed"])
