"""The `detections` artifact: a verdict for each image, and no copy of the image."""

from collections.abc import Mapping, Sequence

import torch

from traso.detect.detection import Verdicts
from traso.store.hdf5.writer import Writer


def write_detections(writer: Writer, sets: Mapping[str, Verdicts], names: Sequence[str], errors: Sequence[str]) -> None:
    """The sets follow one another, and `set` says which each row is from. A row's name and error may be ""."""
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
    if len(sets) > 1:
        for label, size in zip(sets, sizes.tolist(), strict=True):
            writer.results |= {f"n/{label}": size, f"flagged/{label}": flagged[label]}
