"""What artifacts are called, for a person."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from traso.cli.output.terminal import plain
from traso.sizes import format_size
from traso.store.tracking.paths import file_names, without_folders

if TYPE_CHECKING:
    from traso.store.hdf5 import Artifact


def model_name(model: Artifact) -> str:
    method = model.settings.get("recipe", {}).get("method")
    usual = without_folders(model.settings["model"]["architecture"]) + (f", {method}" if method else "")
    return model.settings.get("name") or usual


def detector_name(detector: Artifact) -> str:
    return without_folders(", ".join(filter(None, map(detector.settings.get, ("method", "transform")))))


def summary_of(artifact: Artifact) -> str:
    """Describe an artifact in one line, by the settings and results that its kind names."""
    from traso.store.hdf5.digest import flattened

    facts = dict(flattened(artifact.settings | artifact.results))
    facts["from"] = next((word for word in artifact.provenance.get("arguments", [])[1:2] if word[:1] != "-"), None)
    shown = {path.rpartition(".")[2]: facts.get(path) for path in artifact.spec.summary}
    shown = shown or dict(list(artifact.numbers.items())[:4])
    return ", ".join(f"{key} {_short(key, value)}" for key, value in shown.items() if value is not None)


def labelled_path(out: Path, label: str) -> Path:
    """Name the file to which one of a step's several results goes."""
    return out.with_stem(out.stem + (re.sub(r"[^\w.-]", "-", f"-{label}") if label else ""))


def told_apart[K: Hashable](things: Mapping[K, tuple[str, Mapping[str, Any]]]) -> dict[K, str]:
    """Give unique names to things that each have a name and facts, by adding the first few facts that differ."""
    names, uses = {}, Counter[str]()
    for key, (name, facts) in things.items():
        rivals, shown = [other for k, (same, other) in things.items() if same == name and k != key], []
        for fact in dict.fromkeys(each for own in (facts, *rivals) for each in own):
            if any(rival.get(fact) != facts.get(fact) for rival in rivals):
                rivals = [rival for rival in rivals if rival.get(fact) == facts.get(fact)]
                shown.append(f"{fact.removeprefix('budget.').replace('_', ' ')} {_short(fact, facts.get(fact))}")
        names[key] = f"{name} ({', '.join(shown)})" if shown else name
        # Facts that differ can look alike once they are shortened.
        uses[names[key]] += bool(shown)
        names[key] += f" #{uses[names[key]]}" if uses[names[key]] > 1 else ""
    return names


def _short(key: str, value: Any) -> str:
    value = without_folders(value) if key == "architecture" else file_names(value)
    if isinstance(value, float) and key.endswith(("accuracy", "rate", "bound")):
        return f"{value:.2%}"
    if isinstance(value, float) and key.endswith(("eps", "step_size")) and "/" in format_size(value):
        return format_size(value)
    if isinstance(value, list):
        return ("×" if key.endswith("size") else "+").join(map(str, value))
    return plain(value).plain
