"""`traso detect`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.cli.output.terminal import Table
from traso.cli.output.text_files import check_unedited, csv_text, note_written, write_text
from traso.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from traso.data.dataset import Dataset
    from traso.data.images import Images
    from traso.data.pixels import PixelRange
    from traso.detect.detection import Verdicts
    from traso.detect.detector import Detector
    from traso.detect.drift import Drift

log = logging.getLogger(__name__)
_DRIFT_MEANS = {
    "bulk": "The bulk has moved, as after a change of camera, codec or content, so the guarantee on false alarms may "
    "not hold. If these images are clean, calibrate on their like with --calibration-images.",
    "tail": "Only a tail has grown, by about {share:.1%} of the images, as if some were attacked or foreign.",
}
_COLUMNS = ["set", "index", "file", "prediction", "class", "distance", "flagged", "verdict", "p_value"]


@dataclass(frozen=True)
class _Subject:
    images: Images
    names: Sequence[str] = ()  # of the source's files
    broken: dict[int, str] = field(default_factory=dict)  # rows of the source, as they turn out to be unreadable
    skipped: Mapping[str, str] = field(default_factory=dict)  # files that its dataset was imported without
    is_attacked: bool = False

    def files(self) -> list[str]:
        rows = self.images.index.tolist()
        return [*(self.names[row] if row < len(self.names) else "" for row in rows), *self.skipped]

    def errors(self) -> list[str]:
        return [*(self.broken.get(row, "") for row in self.images.index.tolist()), *self.skipped.values()]

    def indices(self) -> Tensor:
        """Return each image's row in a dataset of these files. Unreadable ones are not counted, and get -1."""
        import torch

        rows, broken = self.images.index, torch.tensor(sorted(self.broken), dtype=torch.long)
        return (rows - torch.searchsorted(broken, rows.contiguous())).masked_fill(torch.isin(rows, broken), -1)


@step_command("detect", writes="detections", takes=("detector", "model", "data", "adversarial"))
def command(
    step: Step,
    images: Annotated[Path | None, option("An image, or a folder of them.", options.INPUTS, "PATH")] = None,
    pixel_range: options.PixelRange = None,
    csv_file: Annotated[
        Path | None, option("Also write each verdict here.", options.OUTPUT, "FILE", name="--csv")
    ] = None,
    max_flagged_rate: Annotated[float | None, number_option("A fraction, for each set.", options.GATES)] = None,
) -> Outcome:
    """Give each image a verdict: benign, too fragile or too robust. Says if the images have drifted.

    Example: traso detect --detector detector.h5 --images uploads/ --csv verdicts.csv
    """
    import torch

    from traso.detect import detection
    from traso.evaluation.gates import Gates
    from traso.rates import Rate
    from traso.store.kinds.detections import write_detections

    if csv_file:
        check_unedited(csv_file, step.store.root, "file of verdicts")
    if pixel_range and not images and "pixel_range" not in step.asked.from_file:
        raise InputError("--pixel-range goes with --images. A dataset keeps the one that import-data was given.")
    gates = Gates(max_flagged_rate=max_flagged_rate)
    detector = step.inputs.detector()
    subjects = _subjects(step, images, detector.shape, options.pixel_range(pixel_range))
    step.name_run(f"{', '.join(subjects)} with {detector.fitted.method.name}")
    for subject in subjects.values():
        detection.check_shape(detector, subject.images)
    model, verdicts = step.inputs.model, {}
    runtime = step.runtime(model, next(iter(subjects.values())).images, detector.reading_of(model))
    for label, subject in subjects.items():
        found = detection.detect(runtime, detector, subject.images, step.progress)
        found = replace(found, source_index=subject.indices())
        verdicts[label] = found.with_unread(torch.tensor([bool(error) for error in subject.errors()]))
    names = [name for subject in subjects.values() for name in subject.files()]
    errors = [error for subject in subjects.values() for error in subject.errors()]
    if unread := [error for error in errors if error]:
        log.warning("%d image(s) have an error for a verdict, and count as flagged. %s", len(unread), unread[0])
    drifts = {label: _drift(detector, label, subject, verdicts[label]) for label, subject in subjects.items()}
    with step.output("detections") as writer:
        write_detections(writer, verdicts, drifts, names, errors)
    sides = detection.side_names(detector.fitted.method.name)
    if csv_file:
        rows = _csv_rows(verdicts, names, model.card.classes, sides)
        if step.asked.skips_broken or unread:
            rows = ([*row, error] for row, error in zip(rows, ["error", *errors], strict=True))
        with step.file(csv_file) as draft:
            write_text(draft, csv_text(rows))
            note_written(draft, step.store.root)
            # It may have been edited while the images were judged.
            check_unedited(csv_file, step.store.root, "file of verdicts")
    shown = [1, -1, detection.UNREAD] if unread else [1, -1]
    flagged = {label: Rate.of(found.flagged) for label, found in verdicts.items()}
    counts = [
        [label, flagged[label], *(int((own.side == side).sum()) for side in shown), drifts[label]]
        for label, own in verdicts.items()
    ]
    unmet = list(gates.unmet_by_verdicts(flagged))
    header = ["images", "flagged", *(sides[side] for side in shown), "drift"]
    return Outcome(writer.results, [Table(f"Verdicts of {detector.fitted}", header, counts)], unmet)


def _drift(detector: Detector, label: str, subject: _Subject, found: Verdicts) -> Drift:
    """Measure a set's drift, and warn of it unless the set is known to be attacked."""
    from traso.detect.drift import batch_drift

    drift = batch_drift(detector, subject.images, found)
    if drift and not subject.is_attacked:
        meaning = _DRIFT_MEANS[drift.kind].format(share=drift.share)
        if drift.kind == "bulk" and (covered := detector.thresholds.varied):
            meaning += f" The guarantee does hold if the change is a mild one of these: {', '.join(covered)}."
        log.warning("Drift: the scores of the set '%s' are not those of the calibration images. %s", label, meaning)
    return drift


def _subjects(
    step: Step, path: Path | None, shape: Sequence[int], pixel_range: PixelRange | None
) -> dict[str, _Subject]:
    """Choose the images: all that an option names; else the adversarial sets in the pipe; else the test images."""
    from traso.attacks.methods import column_names
    from traso.data.files import read_listing
    from traso.data.folders import list_unlabelled
    from traso.models.pairing import framed_images, images_for, unread_images
    from traso.store.kinds.dataset import read_dataset

    inputs, named, subjects = step.inputs, step.inputs.resolver.is_named, {}
    card = inputs.model.card

    def sample(images: Images) -> Images:
        return images.sample(step.limit, step.seed)

    def names_in(dataset: Dataset | None) -> Sequence[str]:
        return getattr(dataset.splits["test"].images, "names", ()) if dataset else ()

    def of_dataset(dataset: Dataset) -> _Subject:
        if dataset.from_files and not dataset.classes:
            images = framed_images(card.told(input_size=tuple(shape)), dataset)
        else:
            images = images_for(inputs.model, dataset)
        return _Subject(sample(images), names_in(dataset), {}, dataset.splits["test"].skipped)

    if path is not None:
        listing, skip = replace(list_unlabelled(path), pixel_range=pixel_range), step.asked.skips_broken
        if skip and step.limit:
            # A sample and its indices are of the files that can be read, so all must be tried first.
            subjects["images"] = of_dataset(read_listing(listing, step.progress, skip=True))
        else:
            files, broken = listing.files(), dict[int, str]()
            images = unread_images(files, card.framing(shape), broken if skip else None)
            subjects["images"] = _Subject(sample(images), files.names, broken)
    if named("adversarial") or not (subjects or named("dataset")):
        sets = inputs.sets(of_dataset=False)
        labels = column_names([(stored.name, stored.budget) for stored in sets])
        for label, stored, artifact in zip(labels, sets, inputs.resolver.given("adversarial"), strict=True):
            # An example goes by the name of its source file, if that data is still in the store.
            source = step.store.ancestor(artifact, "dataset")
            names = names_in(read_dataset(source) if source else None)
            subjects[label] = _Subject(sample(stored.images), names, is_attacked=True)
    if named("dataset") or not subjects:
        subjects["clean"] = of_dataset(inputs.dataset)
    return subjects


def _csv_rows(
    verdicts: Mapping[str, Verdicts], names: Sequence[str], classes: Sequence[str], sides: Mapping[int, str]
) -> Iterator[list[object]]:
    yield list(_COLUMNS)
    files = iter(names)
    for label, found in verdicts.items():
        columns = (found.source_index, found.prediction, found.distance, found.side, found.p_value)
        for index, prediction, distance, side, p in zip(*(column.tolist() for column in columns), strict=True):
            known = classes[prediction] if 0 <= prediction < len(classes) else ""
            yield [label, index, next(files), prediction, known, distance, int(side != 0), sides[side], p]
