"""`traso import-data`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.cli.output.terminal import Table

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

_SOURCE = "digits, cifar10, cifar100, mnist or fashion-mnist; a folder; or a .csv, .npz, .npy or IDX file."
_COLUMN = "Of a CSV file: a heading, a number from 1, or none. By default found."


def _hint(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, rich_help_panel=options.INPUTS)


@step_command("import-data", writes="dataset")
def import_data(
    step: "Step",
    source: Annotated[str, Argument(help=_SOURCE)],
    labels: Annotated[Path | None, _hint("FILE", "Of a .npy or IDX file. By default found by its name.")] = None,
    images: Annotated[Path | None, _hint("DIR", "Where a CSV file's images are. By default found.")] = None,
    label_column: Annotated[str | None, _hint("NAME", _COLUMN)] = None,
    split_column: Annotated[str | None, _hint("NAME", _COLUMN)] = None,
    exact_classes: Annotated[
        bool,
        Option("--exact-classes", help="Each folder, and each spelling, is a class.", rich_help_panel=options.INPUTS),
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
    hints = Hints(
        labels,
        images,
        label_column,
        step.asked.skips_broken,
        split_column,
        options.pixel_range(pixel_range),
        exact_classes,
    )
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
