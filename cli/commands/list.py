"""`traso list`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from traso.cli import options, pipe, terminal
from traso.errors import check_choice

if TYPE_CHECKING:
    from traso.store.artifact import Artifact


def list_artifacts(
    kind: Annotated[str | None, Argument(help="Only this kind, such as model.", show_default=False)] = None,
    store: options.StoreFolder = options.DEFAULT_STORE,
    as_json: options.Json = False,
) -> None:
    """List the artifacts in the store, newest first.

    Example: traso list model
    """
    from traso.store.artifact import KINDS
    from traso.store.catalog import Store

    with terminal.reporting(quiet=True):
        artifacts = Store(store).newest_first(kind and check_choice(kind, KINDS, "kind"))
    entries = [
        {
            "name": a.name,
            "kind": a.kind,
            "digest": a.digest,
            "path": str(a.path),
            "created": a.provenance.get("created"),
            "summary": _summary(a),
        }
        for a in artifacts
    ]
    rows = [[entry["name"], str(entry["created"])[:16].replace("T", " "), entry["summary"]] for entry in entries]
    table = terminal.Table(f"{len(rows)} artifacts in {store}", ["name", "made (UTC)", ""], rows)
    pipe.emit({"command": "list", "entries": entries}, [table], as_json=as_json)


def _summary(artifact: "Artifact") -> str:
    facts = dict(artifact.settings)
    for nested in ("model", "recipe", "attack", "budget"):
        facts |= artifact.settings.get(nested, {})
    shown = {
        "dataset": ("n/train", "n/test", "size"),
        "model": ("architecture", "method", "checkpoint"),
        "strategy": ("eps", "step_size", "steps"),
        "adversarial": ("name", "norm", "eps", "n", "success_rate"),
        "detector": ("method", "transform", "fpr_bound"),
        "sweep": ("families", "n"),
        "detections": ("n", "flagged"),
        "evaluation": ("n", "clean_accuracy", "robust_accuracy", "eps"),
    }[artifact.kind]
    facts |= artifact.results
    return ", ".join(f"{key} {terminal.plain(facts[key])}" for key in shown if facts.get(key) is not None)
