"""The commands that make a report's artifacts again."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from traso.cli.framework.resolution import OPTIONS
from traso.cli.output.naming import labelled_path
from traso.store.hdf5.artifact import Artifact, name_of

# Where things were kept and how they were shown, which decides no result.
_DROPPED = {f"--{name}" for name in (*OPTIONS.values(), "baseline", "out", "store", "experiment", "tag", "csv", "plot")}
_DROPPED_FLAGS = {"-", "--json", "--quiet", "--no-track", "--track", "--resume"}
_STEPS = {"import-data", "import-model", "optimize-strategy", "train", "attack", "calibrate", "calibrate-thresholds"}
_STEPS |= {"detect", "evaluate", "sweep"}


def commands_for(artifacts: Sequence[Artifact]) -> list[str]:
    """List the commands that make the artifacts again. Results go to files, since digests differ by processor."""
    files: dict[str, str] = {}
    steps: dict[str, Path] = {}
    lines = []
    for artifact in artifacts:
        made = artifact.provenance
        if artifact.kind == "evaluation" and made.get("on_the_way"):
            # The command that has its model as --baseline makes it.
            continue
        step = artifact.digest if made.get("on_the_way") or "step" not in made else artifact.step
        words = made.get("arguments", [])
        # Releases before 0.3.0 recorded the whole process's arguments, which for some artifacts are another step's.
        if not words or words[0] not in _STEPS or not _can_make(words[0], artifact.kind):
            lines.append(f"# {artifact.name}: its command was not recorded, so keep its file")
            continue
        if step not in steps:
            steps[step] = Path(f"{len(steps) + 1}-{words[0].removeprefix('import-')}.h5")
            words = _with_inputs(_own_words(words), artifact, files)
            lines.append(shlex.join(["traso", *words, "--out", str(steps[step])]))
        files[artifact.digest] = str(labelled_path(steps[step], made.get("label", "").replace("/", "-")))
    return lines


def _can_make(command: str, kind: str) -> bool:
    return {"dataset": command == "import-data", "model": command in ("import-model", "train")}.get(kind, True)


def _own_words(arguments: Sequence[str]) -> list[str]:
    words, rest = [], iter(arguments)
    for word in rest:
        if word in _DROPPED:
            next(rest, None)
        elif word not in _DROPPED_FLAGS and word.partition("=")[0] not in _DROPPED:
            words.append(word)
    return words


def _with_inputs(words: list[str], artifact: Artifact, files: dict[str, str]) -> list[str]:
    inputs = {kind: [files.get(d, name_of(kind, d)) for d in digests] for kind, digests in artifact.inputs.items()}
    if words[0] == "import-model" and "model" in inputs:
        return [words[0], *inputs["model"], *words[1 + (words[1:2] != [] and not words[1].startswith("--")) :]]
    if named := artifact.provenance.get("baseline"):
        kind = "evaluation" if named in artifact.inputs.get("evaluation", []) else "model"
        words = [*words, "--baseline", files.get(named, name_of(kind, named))]
    if artifact.kind == "detector" and "detector" in inputs:
        # It keeps what that one learnt from, and takes none of it.
        inputs = {kind: inputs[kind] for kind in ("model", "detector")}
    return words + [word for kind in OPTIONS for file in inputs.get(kind, []) for word in (f"--{OPTIONS[kind]}", file)]
