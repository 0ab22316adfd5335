"""`traso export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.disk import check_writable
from traso.errors import InputError, look_up

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

# What each format is of.
_KINDS = {
    "safetensors": "model",
    "state-dict": "model",
    "png": "adversarial",
    "npz": "adversarial",
    "mlflow": "detector",
}
_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "state-dict", ".pth": "state-dict", ".npz": "npz"}
_FOLDERS = {"adversarial": "png", "detector": "mlflow"}
_FORMAT = "safetensors or state-dict of a model; png or npz of a set; mlflow of a detector. By default from --out."


@step_command("export", writes=None, takes=("model", "data", "adversarial", "detector"))
def export(
    step: "Step",
    out: Annotated[Path, Option(metavar="PATH", help="A new file or folder.", rich_help_panel=options.OUTPUT)],
    artifact: Annotated[
        str | None, Argument(help="A model, an adversarial set, a detector, or -.", show_default=False)
    ] = None,
    form: Annotated[
        str | None, Option("--format", metavar="NAME", help=_FORMAT, rich_help_panel=options.OUTPUT)
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file, but never a folder.", rich_help_panel=options.OUTPUT)
    ] = False,
) -> Outcome:
    """Write a model's weights, an adversarial set's images, or a model with its detector for serving.

    Example: traso export model.h5 --out hardened.safetensors
    """
    from traso.cli.output import exporting

    resolver = step.inputs.resolver
    named = step.store.get(artifact) if artifact not in (None, "-") else None
    if named:
        resolver.name(named)
    if "jp" in (form or out.suffix).lower():
        raise InputError("JPEG would change the examples, and undo many. Use --format png.")
    form = form or _BY_SUFFIX.get(out.suffix.lower()) or _folder_format(step)
    kind = look_up(form, _KINDS, "format")
    if named and named.kind != kind and (named.kind, kind) != ("model", "detector"):
        raise InputError(
            f"The format {form} is for an artifact of kind {kind}, and {artifact} is of kind {named.kind}."
        )
    is_folder = form in _FOLDERS.values()
    replaceable = out.is_dir() and not any(out.iterdir()) if is_folder else out.is_file() and overwrite
    if out.exists() and not replaceable:
        fix = "Use another name, or add --overwrite" if out.is_file() and not is_folder else "Use another name"
        raise InputError(f"{out} exists, so it is left alone. {fix}.")
    check_writable(out)
    write = {"model": exporting.export_weights, "adversarial": exporting.export_set, "detector": exporting.export_guard}
    outcome = write[kind](step, out, form)
    step.name_run(form)
    return outcome


def _folder_format(step: "Step") -> str:
    resolver = step.inputs.resolver
    kinds = [kind for kind in _FOLDERS if resolver.is_named(kind)]
    kinds = kinds or [kind for kind in _FOLDERS if resolver.given(kind)]
    if len(kinds) != 1:
        raise InputError("Say what to write: end --out in .safetensors, .pt or .npz, or add --format png or mlflow.")
    return _FOLDERS[kinds[0]]
