"""`traso export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.disk import check_writable
from traso.errors import InputError, look_up

# The kind of artifact that each format is of.
_KINDS = {
    "safetensors": "model",
    "state-dict": "model",
    "onnx": "model",
    "hf": "model",
    "png": "adversarial",
    "npz": "adversarial",
    "mlflow": "detector",
}
_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "state-dict", ".pth": "state-dict", ".onnx": "onnx", ".npz": "npz"}
_FOLDERS = {"adversarial": "png", "detector": "mlflow"}
_FORMAT = (
    "safetensors, state-dict, onnx or hf of a model; png or npz of a set; mlflow of a detector. By default from --out."
)


@step_command("export", writes=None, takes=("model", "data", "adversarial", "detector"))
def command(
    step: Step,
    out: Annotated[Path, option("A new file or folder.", options.OUTPUT, "PATH")],
    artifact: Annotated[
        str | None, Argument(help="A model, an adversarial set, a detector, or -.", show_default=False)
    ] = None,
    form: Annotated[str | None, option(_FORMAT, options.OUTPUT, "NAME", name="--format")] = None,
    overwrite: Annotated[
        bool, option("Replace a file, but never a folder.", options.OUTPUT, name="--overwrite")
    ] = False,
) -> Outcome:
    """Write a model or its weights, an adversarial set's images, or a model with its detector for serving.

    Example: traso export model.h5 --out hardened.safetensors
    """

    from traso.cli.output.exporting import export_guard, export_set
    from traso.cli.output.model_exports import export_model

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
    is_folder = form in ("hf", *_FOLDERS.values())
    replaceable = out.is_dir() and not any(out.iterdir()) if is_folder else out.is_file() and overwrite
    if out.exists() and not replaceable:
        fix = "Use another name, or add --overwrite" if out.is_file() and not is_folder else "Use another name"
        raise InputError(f"{out} exists, so it is left alone. {fix}.")
    check_writable(out)
    outcome = {"model": export_model, "adversarial": export_set, "detector": export_guard}[kind](step, out, form)
    step.name_run(form)
    return outcome


def _folder_format(step: Step) -> str:
    from traso.models.formats.table import form_of
    from traso.store.kinds.model import read_card

    resolver = step.inputs.resolver
    kinds = [kind for kind in _FOLDERS if resolver.is_named(kind)]
    kinds = kinds or [kind for kind in _FOLDERS if resolver.given(kind)]
    if not kinds and any(form_of(read_card(model)) == "hf" for model in resolver.given("model")):
        return "hf"
    if len(kinds) != 1:
        raise InputError("Say what to write: end --out in .safetensors, .pt, .onnx or .npz, or add --format.")
    return _FOLDERS[kinds[0]]
