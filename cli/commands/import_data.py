"""`traso import-data`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table

if TYPE_CHECKING:
    from traso.cli.step import Step


@step_command("import-data", writes="dataset")
def import_data(
    step: "Step",
    source: Annotated[
        str,
        Argument(help="digits, cifar10, cifar100, mnist, fashion-mnist, a folder of class folders, or a .npz file."),
    ],
) -> Outcome:
    """Put labelled images in the store.

    Example: traso import-data photos/
    """
    from traso.data.sources import read_dataset
    from traso.store.dataset import write_dataset

    dataset = read_dataset(source, step.progress)
    with step.output("dataset") as writer:
        write_dataset(writer, dataset)
    rows: list[list[object]] = [[f"{name} images", len(split)] for name, split in dataset.splits.items()]
    rows += [["shape", dataset.shape or "mixed"], ["classes", len(dataset.classes)]]
    metrics = {"n": sum(writer.results.values()), **writer.results, "classes": len(dataset.classes)}
    return Outcome(metrics, [Table("Dataset", ["", ""], rows)])
