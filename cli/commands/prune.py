"""`traso prune`."""

import re
import time
from typing import Annotated

from rich.filesize import decimal

from traso.cli.framework import options, pipe
from traso.cli.framework.options import option
from traso.cli.output import terminal
from traso.cli.output.naming import summary_of
from traso.cli.output.terminal import Table
from traso.errors import InputError

_WHAT = "What goes"


def command(
    older_than: Annotated[str, option("Neither made nor used for so long, such as 12h or 30d.", _WHAT, "TIME")],
    keep: Annotated[
        list[str] | None, option("Artifacts or kinds to keep, with what they need.", _WHAT, "NAMES")
    ] = None,
    trained_models: Annotated[bool, option("Also models that train wrote.", _WHAT, name="--trained-models")] = False,
    delete: Annotated[bool, option("Without --delete, nothing is removed.", _WHAT, name="--delete/--dry-run")] = False,
    store: options.StoreFolder = options.DEFAULT_STORE,
    as_json: options.Json = False,
) -> None:
    """Remove old artifacts that nothing else in the store needs, and old unfinished work.

    Example: traso prune --older-than 30d --keep evaluation --delete
    """
    from traso.cli.framework.housekeeping import existing_store, tidy_store
    from traso.store.hdf5.registry import KINDS
    from traso.store.kinds.model import is_trained
    from traso.store.workspace.pruning import carry_out, plan_pruning, size_of

    before = time.time() - _age(older_than)
    running = tidy_store(found := existing_store(store))
    with terminal.reporting(quiet=True):
        if running and delete:
            raise InputError(f"{running} step(s) are at work in this store, and may need what is old. Wait for them.")
        wanted = {name if name in KINDS else found.get(name).digest for name in options.words(keep)}
        plan = plan_pruning(
            found, before, lambda a: a.kind in wanted or a.digest in wanted or (is_trained(a) and not trained_models)
        )
        described = {artifact.path: summary_of(artifact) for artifact in plan.unneeded}
        described |= dict.fromkeys(plan.unfinished, "unfinished work")
        sizes = {path: size_of(path) for path in described}
        if delete:
            carry_out(plan, found)
    total = sum(sizes.values())
    record = {"command": "prune", "deleted": delete, "paths": list(map(str, sizes))}
    record["metrics"] = {"n": len(sizes), "bytes": total, "kept": len(plan.spared)}
    title = f"{'Removed' if delete else 'Would remove'} {len(sizes)} items, {decimal(total)}"
    caption = f"{len(plan.spared)} old artifacts stay: trained models, --keep, and what those or newer ones need."
    rows = [[path.stem, decimal(size), described[path]] for path, size in sizes.items()]
    table = Table(title, ["name", "size", ""], rows, caption if delete else f"{caption} Add --delete to go ahead.")
    pipe.emit(record, [table], as_json=as_json)


def _age(text: str) -> float:
    if not re.fullmatch(r"[0-9.]+(min|[shdw])", text.strip()):
        cause = "could be minutes or months" if re.fullmatch(r"[0-9.]+[mM]", text.strip()) else "is no age"
        raise InputError(f"--older-than {text} {cause}. Give it in s, min, h, d or w, such as 6min or 180d.")
    return options.seconds(text.replace("min", "m"))
