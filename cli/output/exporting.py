"""What `traso export` writes of a detector and of an adversarial set."""

import logging
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from traso.attacks.verify import Arrays, Block
from traso.cli.framework.frame import Outcome
from traso.cli.framework.step import Step
from traso.cli.output.terminal import Table
from traso.cli.output.text_files import csv_text, write_text
from traso.data.decoding import to_image
from traso.data.images import Images
from traso.data.pixels import as_bytes
from traso.disk import check_space
from traso.errors import InputError
from traso.evaluation.run import AdversarialSet
from traso.models.pairing import images_for
from traso.rates import Rate
from traso.runtime.collecting import Collected
from traso.store.serving import save_for_serving

log = logging.getLogger(__name__)
_VERDICTS = ("labels", "predictions", "attempted", "success", "distance", "source_index")
_PIECE_VALUES = 1 << 22


def export_guard(step: Step, out: Path, form: str) -> Outcome:
    detector, model = step.inputs.detector_artifact(), step.inputs.model_artifact
    check_space((out, 2 * sum(artifact.path.stat().st_size for artifact in (model, detector))))
    with step.file(out) as draft:
        guard, bundles = save_for_serving(draft, model, detector, step.workspace.draft())
    rows = [("detector", guard.detector.fitted), ("false positives", f"at most {guard.fpr_bound:.2%}")]
    if files := dict.fromkeys(name for bundle in bundles for name in bundle.names):
        log.warning("The export holds these files of yours, which it may need to answer: %s.", ", ".join(files))
    if whole := dict.fromkeys(bundle.main.name for bundle in bundles if not bundle.is_trimmed):
        log.warning(
            "Trimmed, the code of %s fails or answers otherwise. So it and what it imports are untrimmed, with every "
            "comment and every file that they name. Look for secrets in them before you share the export.",
            " and ".join(whole),
        )
    caption = "Serve it with: mlflow models serve --env-manager local --model-uri FOLDER"
    return Outcome({"fpr_bound": guard.fpr_bound}, [Table("MLflow model", ["", ""], rows, caption)])


def export_set(step: Step, out: Path, form: str) -> Outcome:
    inputs = step.inputs
    given = inputs.resolver.given("adversarial") or [inputs.resolver.required("adversarial", lambda artifact: True)]
    if len(given) > 1:
        raise InputError(f"There are {len(given)} adversarial sets. Name one, such as {given[0].name}.")
    (stored,) = inputs.sets(of_dataset=form == "png")
    stored = replace(stored, images=stored.images.sample(step.limit, step.seed))
    rows = torch.isin(given[0].tensor("source_index"), stored.images.index)
    before = {key: given[0].tensor(key)[rows] for key in (*_VERDICTS, "targets") if key in given[0].arrays}
    check_space((out, len(stored.images) * int(np.prod(stored.images.shape)) * (4 if form == "npz" else 1)))
    with step.file(out) as draft:
        write = _write_npz if form == "npz" else _write_pngs
        after = write(step, draft, stored, before)
    rates = [Rate.of(verdicts["success"][verdicts["attempted"]]) for verdicts in (before, after)]
    metrics = {"n": len(stored.images), "successes": rates[1].count, "success_rate": rates[1].value}
    caption = "Rounding to 8 bits undid some. `traso attack --quantize` makes ones that last."
    shown, undone = [["as stored", rates[0]], ["as written", rates[1]]], rates[1].count < rates[0].count
    table = Table(f"{stored.name}, {stored.budget}", ["", "success"], shown, caption if undone else "")
    return Outcome(metrics, [table])


def _write_npz(step: Step, path: Path, stored: AdversarialSet, verdicts: Arrays) -> Arrays:
    """Stream a set into a .npz file. np.savez would need all the images in memory."""
    images = stored.images
    with path.open("wb") as file:
        np.savez(file, **{key.replace("targets", "aims"): own for key, own in verdicts.items()})  # type: ignore[arg-type]
    with zipfile.ZipFile(path, "a") as archive, archive.open("images.npy", "w", force_zip64=True) as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(images), *images.shape)}
        np.lib.format.write_array_header_1_0(member, header)
        for block in _reporting(step, images.blocks(max(1, _PIECE_VALUES // int(np.prod(images.shape)))), len(images)):
            member.write(block.read().numpy().tobytes())
    return verdicts


def _write_pngs(step: Step, folder: Path, stored: AdversarialSet, before: Arrays) -> Arrays:
    """Write a set as PNG files, rounded inside the budget, and judge it again as they hold it."""
    if stored.images.shape[0] not in (1, 3):
        raise InputError(f"A PNG file holds one channel or three, and these have {stored.images.shape[0]}. Use .npz.")
    clean = images_for(step.inputs.model, step.inputs.dataset).at_rows(stored.images.index)
    if len(clean) < len(stored.images) or clean.shape != stored.images.shape:
        raise InputError(f"{stored.name} is not of this model's test images. Attack them again.")
    runtime, after = step.runtime(step.inputs.model, clean), Collected(len(clean))
    budget = replace(stored.budget, quantize=True)
    (folder / "images").mkdir(parents=True)
    for source in _reporting(step, clean.blocks(runtime.block_size), len(clean)):
        block, rows = Block.of(runtime, source), torch.isin(stored.images.index, source.index)
        block.check_rounding(budget)
        examples = budget.project_and_round(stored.images[rows].read(runtime.device), block.images)
        found = block.judge(examples, before["targets"][rows].to(runtime.device) if "targets" in before else None)
        found["distance"] = budget.distance(examples, block.images)
        found |= {"labels": block.labels, "source_index": source.index}
        after.add({key: found[key].cpu() for key in _VERDICTS})
        for row, pixels in zip(source.index.tolist(), as_bytes(examples.numpy(force=True)), strict=True):
            to_image(pixels).save(folder / _file_name(row))
    names = getattr(step.inputs.dataset.splits["test"].images, "names", ())
    write_text(folder / "labels.csv", csv_text(_listing(after, step.inputs.model.card.classes, names)))
    return after


def _listing(verdicts: Arrays, classes: Sequence[str], names: Sequence[str]) -> Iterator[list[object]]:
    yield ["file", "label", "class", "prediction", "success", "distance", "source"]
    columns: list[Tensor] = [verdicts[key] for key in ("source_index", "labels", "predictions", "success", "distance")]
    for row, label, prediction, success, distance in zip(*(column.tolist() for column in columns), strict=True):
        known, source = classes[label] if classes else "", names[row] if names else ""
        yield [_file_name(row), label, known, prediction, int(success), distance, source]


def _file_name(row: int) -> str:
    return f"images/{row:06d}.png"


def _reporting(step: Step, blocks: Iterable[Images], total: int) -> Iterator[Images]:
    done = 0
    for block in blocks:
        yield block
        step.progress("exporting", done := done + len(block), total)
