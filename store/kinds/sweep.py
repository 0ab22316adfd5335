"""The `sweep` artifact: the distances and ROC curves of each transformation against each attack family."""

from collections.abc import Mapping
from typing import Annotated, Any

from traso.detect.evaluation.sweep import RULES, Distances
from traso.detect.transforms.table import Transform
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each
from traso.store.hdf5.schema import NonEmpty, Schema


class _Settings(Schema):
    transforms: Annotated[list[str], NonEmpty]
    families: Annotated[list[str], NonEmpty]


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    for n in range(len(settings["transforms"])):
        yield from each("float64 _", f"{n}/reference", f"{n}/clean")
        yield from ((f"{n}/{m}/distance", "float64 _") for m in range(len(settings["families"])))


def write_sweep(writer: Writer, found: Mapping[Transform, Distances]) -> None:
    for number, distances in enumerate(found.values()):
        writer.put_all(f"{number}/", {"reference": distances.reference, "clean": distances.clean})
        for place, (family, own) in enumerate(distances.families.items()):
            curves = {f"roc_{rule}": distances.curve(family, rule) for rule in RULES}
            writer.put_all(f"{number}/{place}/", {"distance": own, **curves})
    first = next(iter(found.values()))
    writer.settings |= {"transforms": [str(transform) for transform in found], "families": list(first.families)}
    writer.results |= {"n": len(first.clean), **{f"n/{name}": len(own) for name, own in first.families.items()}}
    writer.results |= {f"auc/{transform}": distances.mean_auc() for transform, distances in found.items()}


def read_sweep(artifact: Artifact) -> dict[str, Distances]:
    families = artifact.settings["families"]
    return {
        transform: Distances(
            artifact.tensor(f"{number}/reference"),
            artifact.tensor(f"{number}/clean"),
            {family: artifact.tensor(f"{number}/{place}/distance") for place, family in enumerate(families)},
        )
        for number, transform in enumerate(artifact.settings["transforms"])
    }


KIND = Kind(
    _layout, _Settings, required_inputs=("model",), summary=("families", "n"), has_figures=lambda artifact: True
)
