"""`traso detect`."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.cli.step import Step
    from traso.data.dataset import Dataset
    from traso.data.images import Images
    from traso.detect.detection import Verdicts


@dataclass(frozen=True)
class _Subject:
    images: "Images"
    files: Sequence[str]  # of each image, or ""


@step_command("detect", writes="detections", takes=("detector", "model", "data", "adversarial"))
def detect(
    step: "Step",
    images: Annotated[
        Path | None, Option(metavar="PATH", help="An image, or a folder of them.", rich_help_panel=options.INPUTS)
    ] = None,
    csv_file: Annotated[
        Path | None,
        Option("--csv", metavar="FILE", help="Also write each verdict here.", rich_help_panel=options.OUTPUT),
    ] = None,
    max_flagged_rate: Annotated[float | None, options.number_option("A fraction, for each set.", options.GATES)] = None,
) -> Outcome:
    """Give each image a verdict: benign, too fragile or too robust.

    Example: traso detect --detector detector.h5 --images uploads/ --csv verdicts.csv
    """
    from traso.detect import detection
    from traso.rates import Rate
    from traso.store.detections import write_detections

    if csv_file and (csv_file.is_dir() or (csv_file.is_file() and csv_file.suffix.lower() not in (".csv", ".txt"))):
        raise InputError(f"{csv_file} exists and is no .csv file, so it is left alone. Use another name.")
    options.check_fractions(max_flagged_rate=max_flagged_rate)
    detector = step.inputs.detector(required=True)
    assert detector is not None
    subjects = _subjects(step, images, detector.shape)
    for subject in subjects.values():
        detection.check_shape(detector, subject.images)
    runtime = step.runtime(next(iter(subjects.values())).images, labelled=False)
    verdicts = {label: detection.detect(runtime, detector, s.images, step.progress) for label, s in subjects.items()}
    with step.output("detections") as writer:
        write_detections(writer, verdicts, [name for subject in subjects.values() for name in subject.files])
    sides = detection.side_names(detector)
    if csv_file:
        _write_csv(csv_file, subjects, verdicts, step.inputs.model.card.classes, sides)
    rows = [
        [label, Rate.of(found.flagged), int((found.side > 0).sum()), int((found.side < 0).sum())]
        for label, found in verdicts.items()
    ]
    unmet = [
        f"of {label}, {Rate.of(found.flagged)} are flagged, above {max_flagged_rate:.2%}."
        for label, found in verdicts.items()
        if max_flagged_rate is not None and found.flagged.double().mean() > max_flagged_rate
    ]
    header = ["images", "flagged", sides[1], sides[-1]]
    return Outcome(writer.results, [Table(f"Verdicts of {detector.fitted}", header, rows)], unmet)


def _subjects(step: "Step", path: Path | None, shape: Sequence[int]) -> dict[str, _Subject]:
    """All that an option names; else the adversarial sets in the pipe; else the test images."""
    from traso.attacks.methods import column_names
    from traso.models.pairing import images_for
    from traso.store.dataset import read_dataset

    inputs, named, subjects = step.inputs, step.inputs.resolver.is_named, {}

    def subject(images: "Images", dataset: "Dataset | None" = None) -> _Subject:
        images = images.sample(step.limit, step.seed)
        names = getattr(dataset.splits["test"].images, "names", None) if dataset else None
        return _Subject(images, [names[row] if names else "" for row in images.index.tolist()])

    if path is not None:
        subjects["images"] = subject(*inputs.image_files(path, shape))
    if named("adversarial") or not (subjects or named("dataset")):
        sets = inputs.sets(of_dataset=False)
        labels = column_names([(stored.name, stored.budget) for stored in sets])
        for label, stored, artifact in zip(labels, sets, inputs.resolver.given("adversarial"), strict=True):
            # An example goes by the name of its source file, if that data is still in the store.
            source = step.store.ancestor(artifact, "dataset")
            subjects[label] = subject(stored.images, read_dataset(source) if source else None)
    if named("dataset") or not subjects:
        subjects["clean"] = subject(images_for(inputs.model, inputs.dataset), inputs.dataset)
    return subjects


def _write_csv(
    path: Path,
    subjects: Mapping[str, _Subject],
    verdicts: Mapping[str, "Verdicts"],
    classes: Sequence[str],
    sides: Mapping[int, str],
) -> None:
    def text(cell: str) -> str:
        # A spreadsheet would run a cell that starts like a formula.
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["set", "index", "file", "prediction", "class", "distance", "flagged", "verdict", "p_value"])
        for label, found in verdicts.items():
            columns = (
                values.tolist()
                for values in (found.source_index, found.prediction, found.distance, found.side, found.p_value)
            )
            for name, index, prediction, distance, side, p in zip(subjects[label].files, *columns, strict=True):
                known = classes[prediction] if 0 <= prediction < len(classes) else ""
                writer.writerow(
                    [text(label), index, text(name), prediction, text(known), distance, int(side != 0), sides[side], p]
                )
