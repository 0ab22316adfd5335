"""The `detections` artifact: a verdict for each image, and no copy of the image."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch

from traso.detect.detection import Verdicts
from traso.detect.drift import Drift
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each, require_within
from traso.store.hdf5.schema import NonEmpty, Schema


class _Settings(Schema):
    sets: Annotated[list[str], NonEmpty]


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from each("int n", "prediction", "source_index", "set")
    yield from {"distance": "float n", "flagged": "bool n", "side": "side n", "p_value": "?float n"}.items()
    yield from each("?text n", "names", "errors")
    require_within(arrays, "set", 0, len(settings["sets"]))
    require_within(arrays, "side", -1, 3)


def write_detections(
    writer: Writer,
    sets: Mapping[str, Verdicts],
    drifts: Mapping[str, Drift],
    names: Sequence[str],
    errors: Sequence[str],
) -> None:
    """Write the sets one after another, with `set` to say which each row is from. A name or an error may be ""."""
    for key in ("distance", "flagged", "side", "p_value", "prediction", "source_index"):
        writer.put(key, torch.cat([getattr(verdicts, key) for verdicts in sets.values()]))
    sizes = torch.tensor([len(verdicts.distance) for verdicts in sets.values()])
    writer.put("set", torch.repeat_interleave(sizes))
    for key, texts in (("names", names), ("errors", errors)):
        if any(texts):
            writer.put_texts(key, texts)
    writer.settings["sets"] = list(sets)
    flagged = {label: int(verdicts.flagged.sum()) for label, verdicts in sets.items()}
    writer.results |= {"n": int(sizes.sum()), "flagged": sum(flagged.values())}
    if any(errors):
        writer.results["errors"] = sum(map(bool, errors))
    # Of several sets, the one that has drifted most surely speaks for all.
    writer.results |= min(drifts.values(), key=lambda drift: 2 if drift.p_value is None else drift.p_value).metrics()
    if len(sets) > 1:
        for label, size in zip(sets, sizes.tolist(), strict=True):
            own = {"n": size, "flagged": flagged[label], **drifts[label].metrics()}
            writer.results |= {f"{key}/{label}": value for key, value in own.items()}


def read_drift(artifact: Artifact, label: str) -> str | None:
    """Return the kind of a set's drift, if that was tested."""
    suffix, results = f"/{label}" if artifact.settings["sets"][1:] else "", artifact.results
    if results.get(f"drift_p_value{suffix}") is None:
        return None
    return next((kind for kind in ("bulk", "tail") if results.get(f"drift_{kind}{suffix}")), "none")


KIND = Kind(_layout, _Settings, required_inputs=("detector",), summary=("n", "flagged", "errors"))
