"""Putting a model that the user brings into the store."""

import itertools
import json
import shlex
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from traso.models.classifier import Classifier
from traso.models.examination import examine_without_data
from traso.models.opaque import Converted
from traso.store import trust
from traso.store.hdf5 import Artifact, Writer
from traso.store.kinds.examinations import examination_in
from traso.store.kinds.model import write_model
from traso.usercode import SourceFile


def save_model(
    model: Classifier,
    source: SourceFile | None,
    writing: Callable[[], AbstractContextManager[Writer]],
    saved: list[Artifact],
    seen_keys: Tensor | None = None,
    name: str | None = None,
) -> None:
    """Examine the model, and store it by `writing`, which adds the artifact to `saved`."""
    examination, card = examine_without_data(model), model.card
    if source:
        # Only now, since forward() may import more of them.
        card = replace(card, neighbours=source.neighbour_digests())
        trust.remember(source)
    trust.remember_program(card)
    # An ONNX graph holds its own weights, under names that no converter can change.
    weights = {} if isinstance(model.network, Converted) and model.network.original else model.state_dict()
    for variant in itertools.count():
        with writing() as writer:
            write_model(writer, card, weights, examination, seen_keys)
            writer.settings |= {key: own for key, own in (("variant", variant), ("name", name)) if own}
        # The store may hold the same weights and code, from a time or a folder in which they answered otherwise.
        kept = examination_in(saved[-1])
        if not (kept and examination) or kept.probe.matches(examination.probe):
            return
        saved.pop()


def import_command(model: Artifact, facts: Mapping[str, Any]) -> str:
    """Write the command that states these facts about a model."""
    words = ["traso", "import-model", str(model.path)]
    for key, value in facts.items():
        option, values = key.replace("_", "-"), value if isinstance(value, tuple) else (value,)
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        elif any("," in str(one) for one in values):
            words += [f"--{option}", json.dumps(values)]
        else:
            words += [f"--{option}", ",".join(f"{one:.8g}" if isinstance(one, float) else str(one) for one in values)]
    return shlex.join(words)
