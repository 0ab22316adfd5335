"""`traso import-data`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.cli.output.terminal import Table
from traso.errors import InputError

_SOURCE = "digits, cifar10, cifar100, mnist or fashion-mnist; a folder; or a table or a file of many images."
_COLUMN = "Of a CSV or Parquet file: a heading, a number from 1, or none. By default found."


@step_command("import-data", writes="dataset")
def command(
    step: Step,
    source: Annotated[str, Argument(help=_SOURCE)],
    labels: Annotated[
        Path | None, option("Of a .npy or IDX file, or of ImageNet. By default found.", options.INPUTS, "FILE")
    ] = None,
    images: Annotated[
        Path | None, option("Where a CSV file's images are. By default found.", options.INPUTS, "DIR")
    ] = None,
    label_column: Annotated[str | None, option(_COLUMN, options.INPUTS, "NAME")] = None,
    split_column: Annotated[str | None, option(_COLUMN, options.INPUTS, "NAME")] = None,
    target_column: Annotated[
        str | None, option("Of a CSV file: each image's class for attack --target column.", options.INPUTS, "NAME")
    ] = None,
    shape: Annotated[
        str | None, option("Of a CSV file's pixels, in their order. By default a square.", options.INPUTS, "H,W[,C]")
    ] = None,
    exact_classes: Annotated[
        bool, option("Each folder, and each spelling, is a class.", options.INPUTS, name="--exact-classes")
    ] = False,
    pixel_range: options.PixelRange = None,
    on_error: options.OnError = "stop",
) -> Outcome:
    """Put images, and their labels if they have any, in the store.

    Example: traso import-data photos/
    """
    from traso.data.sources import Hints, read_dataset
    from traso.store.kinds.dataset import stored_size, write_dataset

    step.name_run(Path(source).name)
    skip, levels = step.asked.skips_broken, options.pixel_range(pixel_range)
    hints = Hints(labels, images, label_column, skip, split_column, levels, exact_classes, _shape(shape), target_column)
    dataset = read_dataset(source, step.progress, hints)
    step.reserve(stored_size(dataset))
    with step.output("dataset") as writer:
        write_dataset(writer, dataset, step.progress)
    metrics = {"n": sum(writer.results.values()), **writer.results, "classes": len(dataset.classes)}
    rows: list[list[object]] = [[f"{name} images", len(split)] for name, split in dataset.splits.items()]
    shown = ", ".join([*dataset.classes[:5], "…"] if len(dataset.classes) > 5 else dataset.classes)
    rows += [["shape", "×".join(map(str, dataset.shape or ["mixed"]))]]
    rows += [["classes", f"{len(dataset.classes)}: {shown}" if dataset.classes else "none; the images have no labels"]]
    if skipped := sum(len(split.skipped) for split in dataset.splits.values()):
        metrics["skipped"] = skipped
        rows.append(["skipped", skipped])
    return Outcome(metrics, [Table("Dataset", ["", ""], rows)])


def _shape(text: str | None) -> tuple[int, ...] | None:
    if text is not None and not re.fullmatch(r"[1-9]\d{0,3}([,x][1-9]\d{0,3}){1,2}", text):
        raise InputError(f"Expected --shape as H,W or H,W,C or C,H,W, such as 28,28; got {text!r}.")
    return None if text is None else tuple(map(int, re.split("[,x]", text)))
