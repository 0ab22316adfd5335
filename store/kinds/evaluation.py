"""The `evaluation` artifact: every verdict behind the figures, and no images."""

from collections.abc import Mapping
from typing import Annotated, Any

from traso.attacks.findings import FINDINGS, Finding
from traso.data.dataset import MAX_CLASSES
from traso.detect.evaluation.guarded import Adaptive
from traso.evaluation.result import Column, Evaluation, Varied
from traso.store.hdf5 import Arrays, Artifact, Kind, Layouts, Writer, each, require_within, under
from traso.store.hdf5.schema import NonEmpty, Results, Schema
from traso.store.kinds.adversarial import StoredAttack
from traso.store.kinds.budgets import StoredBudget, decode_budget, encode_budget


class _Column(Schema):
    label: str
    budget: StoredBudget


class _Settings(Schema):
    columns: list[_Column]
    attacks: list[StoredAttack]
    budgets: Annotated[list[StoredBudget], NonEmpty]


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
        yield from ((f"columns/{n}/distance_{norm}", "float n") for norm in norms)
    for group in ("", *(f"columns/{n}/" for n in range(len(settings["columns"])))):
        for kind in {path.removeprefix(group).split("/")[1] for path in under(arrays, f"{group}varied")}:
            layouts = {"tried": "bool n", "predictions": "int n", "scores": "float64 n"}
            yield from ((f"{group}varied/{kind}/{name}", layout) for name, layout in layouts.items())
    if under(arrays, "adaptive"):
        yield from {"adaptive/source_index": "int sample", "adaptive/undetected": "bool sample"}.items()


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
        writer.put_all(f"columns/{number}/", arrays | Varied.to_arrays(column.varied))
    if adaptive:
        writer.put_all("adaptive/", {"source_index": adaptive.source_index, "undetected": adaptive.evaded})
    writer.settings["columns"] = [{"label": k, "budget": encode_budget(c.budget)} for k, c in result.columns.items()]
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
        columns[column["label"]] = Column(budget, own["predictions"], distances, own.get("detector_distance"), varied)
    findings = {
        key: Finding(text, key in FINDINGS and FINDINGS[key].unreliable)
        for key, text in artifact.results["findings"].items()
    }
    budgets = [decode_budget(budget) for budget in artifact.settings["budgets"]]
    varied = Varied.from_arrays({path: artifact.tensor(path) for path in under(artifact.arrays, "varied")})
    return Evaluation(*clean, scores, columns, budgets, findings, (), varied)  # type: ignore[arg-type, call-arg]


KIND = Kind(
    _layout,
    _Settings,
    _Results,
    required_inputs=("model", "dataset"),
    summary=("n", "clean_accuracy", "robust_accuracy", "eps"),
    has_figures=lambda artifact: True,
)
