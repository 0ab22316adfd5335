"""The `evaluation` artifact: every verdict behind the figures, and no images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from traso.attacks.findings import FINDINGS, Finding
from traso.data.dataset import MAX_CLASSES
from traso.detect.evaluation.guarded import Adaptive
from traso.evaluation.comparison import BaselineComparison, Paired
from traso.evaluation.result import Column, Evaluation, Varied
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each, require, require_within, under
from traso.store.hdf5.schema import NonEmpty, Results, Schema
from traso.store.kinds.adversarial import StoredAttack
from traso.store.kinds.budgets import StoredBudget, decode_budget, encode_budget
from traso.store.kinds.corruptions import StoredCorruptions, corruptions_layout, read_corruptions, write_corruptions

# The groups that list the images that were lost against a baseline.
_LOST = ("newly_wrong", "newly_breakable")


class _Column(Schema):
    label: str
    budget: StoredBudget


class _Baseline(Schema):
    name: str
    doubts: list[str]
    notes: list[str]
    max_drop: Annotated[float, Field(ge=0, le=1)] | None


class _Settings(Schema):
    columns: list[_Column]
    attacks: list[StoredAttack]
    budgets: Annotated[list[StoredBudget], NonEmpty]
    comparison: _Baseline | None = None
    corruptions: StoredCorruptions | None = None


class _Results(Results):
    findings: dict[str, str]
    reliable: bool


def _layout(settings: Mapping[str, Any], arrays: Arrays) -> Layouts:
    yield from each("int n", "source_index", "source_key", "labels", "predictions")
    require_within(arrays, "labels", 0, MAX_CLASSES)
    scores = "float64 n" if "detector_distance" in arrays else "?float64 n"
    yield "detector_distance", scores
    norms = {budget["norm"] for budget in (*settings["budgets"], *(own["budget"] for own in settings["columns"]))}
    for n in range(len(settings["columns"])):
        yield from {f"columns/{n}/predictions": "int n", f"columns/{n}/detector_distance": scores}.items()
        yield f"columns/{n}/queries", "?int n"
        yield from ((f"columns/{n}/distance_{norm}", "float n") for norm in norms)
    for group in ("", *(f"columns/{n}/" for n in range(len(settings["columns"])))):
        for kind in {path.removeprefix(group).split("/")[1] for path in under(arrays, f"{group}varied")}:
            layouts = {"tried": "bool n", "predictions": "int n", "scores": "float64 n"}
            yield from ((f"{group}varied/{kind}/{name}", layout) for name, layout in layouts.items())
    yield from corruptions_layout(settings, arrays)
    if under(arrays, "adaptive"):
        yield from {"adaptive/source_index": "int sample", "adaptive/undetected": "bool sample"}.items()
    if settings.get("comparison"):
        yield from {"baseline/correct": "bool n", "baseline/robust": "?bool n"}.items()
        require("baseline/robust" not in arrays or settings["columns"], "baseline/robust")
        for name in _LOST:
            yield f"{name}/names", f"?text {name}"
            yield f"{name}/source_index", f"{'' if f'{name}/names' in arrays else '?'}int {name}"


def write_evaluation(
    writer: Writer, result: Evaluation, metrics: Mapping[str, float | None], adaptive: Adaptive | None
) -> None:
    clean = {"source_index": result.source_index, "source_key": result.keys, "labels": result.labels}
    writer.put_all("", clean | {"predictions": result.predictions} | Varied.to_arrays(result.varied))
    if result.columns:
        writer.put("robust", result.robust(result.budget))
    if result.scores is not None:
        writer.put("detector_distance", result.scores)
    for number, column in enumerate(result.columns.values()):
        arrays = {"predictions": column.predictions, **{f"distance_{n}": d for n, d in column.distances.items()}}
        if column.scores is not None:
            arrays["detector_distance"] = column.scores
        if column.queries is not None:
            arrays["queries"] = column.queries
        writer.put_all(f"columns/{number}/", arrays | Varied.to_arrays(column.varied))
    if adaptive:
        writer.put_all("adaptive/", {"source_index": adaptive.source_index, "undetected": adaptive.evaded})
    if result.comparison:
        _write_comparison(writer, result.comparison)
    write_corruptions(writer, result.corruptions)
    writer.settings["columns"] = [{"label": k, "budget": encode_budget(c.budget)} for k, c in result.columns.items()]
    if result.columns and result.budget.attacker.only_asks:
        writer.settings["access"] = result.budget.attacker.access
    writer.settings["attacks"] = result.attacks
    writer.settings["budgets"] = [encode_budget(budget) for budget in result.budgets]
    writer.results |= {**metrics, "findings": {key: finding.text for key, finding in result.findings.items()}}


def read_evaluation(artifact: Artifact) -> Evaluation:
    clean = [artifact.tensor(name) for name in ("source_index", "source_key", "labels", "predictions")]
    scores = artifact.tensor("detector_distance") if "detector_distance" in artifact.arrays else None
    columns = {}
    for number, column in enumerate(artifact.settings["columns"]):
        own = artifact.group(f"columns/{number}/")
        distances = artifact.group(f"columns/{number}/distance_")
        budget, varied = decode_budget(column["budget"]), Varied.from_arrays(own)
        own_scores, queries = own.get("detector_distance"), own.get("queries")
        columns[column["label"]] = Column(budget, own["predictions"], distances, own_scores, varied, queries)
    findings = {
        key: Finding(text, key in FINDINGS and FINDINGS[key].unreliable)
        for key, text in artifact.results["findings"].items()
    }
    budgets = [decode_budget(budget) for budget in artifact.settings["budgets"]]
    varied = Varied.from_arrays({path: artifact.tensor(path) for path in under(artifact.arrays, "varied")})
    attacks = artifact.settings["attacks"]
    result = Evaluation(*clean, scores, columns, budgets, findings, attacks, varied)  # type: ignore[arg-type, call-arg]
    return replace(result, comparison=_read_comparison(artifact, result), corruptions=read_corruptions(artifact))


def _write_comparison(writer: Writer, comparison: BaselineComparison) -> None:
    writer.put("baseline/correct", comparison.figures["clean"].old)
    if "robust" in comparison.figures:
        writer.put("baseline/robust", comparison.figures["robust"].old)
    for name, rows in zip(_LOST, (comparison.newly_wrong, comparison.newly_breakable), strict=True):
        if len(rows):
            writer.put(f"{name}/source_index", rows)
        if len(rows) and comparison.file_names:
            writer.put_texts(f"{name}/names", [comparison.file_names[row] for row in rows.tolist()])
    facts = {"name": comparison.baseline, "max_drop": comparison.max_drop}
    writer.settings["comparison"] = facts | {"doubts": comparison.doubts, "notes": comparison.notes}


def _read_comparison(artifact: Artifact, result: Evaluation) -> BaselineComparison | None:
    if not (facts := artifact.settings.get("comparison")):
        return None
    old, names = artifact.group("baseline/"), dict[int, str]()
    figures = {"clean": Paired(old["correct"], result.correct)}
    if "robust" in old:
        figures["robust"] = Paired(old["robust"], result.robust(result.budget))
    for name in _LOST:
        if texts := artifact.texts(f"{name}/names"):
            names |= zip(artifact.tensor(f"{name}/source_index").tolist(), texts, strict=True)
    rows, labels = result.source_index, result.labels
    return BaselineComparison(
        facts["name"], rows, labels, figures, facts["doubts"], facts["notes"], names, facts["max_drop"]
    )


KIND = Kind(
    _layout,
    _Settings,
    _Results,
    required_inputs=("model", "dataset"),
    summary=("n", "clean_accuracy", "robust_accuracy", "eps", "access"),
    has_figures=lambda artifact: True,
)
