"""The figures that one artifact gives."""

from matplotlib.figure import Figure

from traso.cli.figures import corruptions, detection, robustness, training
from traso.data.labels import are_names
from traso.detect.detectors.methods import OF_ONE_TRANSFORM
from traso.detect.evaluation.performance import in_report
from traso.store.hdf5 import Artifact
from traso.store.kinds.detector import read_fit_scores, read_seen_keys, read_thresholds
from traso.store.kinds.evaluation import read_evaluation
from traso.store.kinds.model import read_history
from traso.store.kinds.strategy import read_searches
from traso.store.kinds.sweep import read_sweep
from traso.store.workspace.catalog import Store
from traso.threats import STANDARD

_FEWEST_POINTS = 10


def figures_of(artifact: Artifact, store: Store) -> dict[str, Figure]:
    """Draw an artifact's figures, by name. The features take seconds, and so are drawn apart."""
    if artifact.kind == "model":
        return _of_training(artifact)
    if artifact.kind == "strategy":
        return {"search": training.draw_convergence(read_searches(artifact))}
    if artifact.kind == "detector":
        return {"scores": _of_detector(artifact)}
    if artifact.kind == "sweep":
        return {"sweep": detection.draw_sweep(read_sweep(artifact))}
    return _of_evaluation(artifact, store) if artifact.kind == "evaluation" else {}


def features_of(model: Artifact) -> Figure | None:
    found = {key: rows.numpy() for key, rows in model.group("features/").items()}
    if len(labels := found.pop("labels", ())) < _FEWEST_POINTS or not found:
        return None
    by_epoch = {int(epoch): rows[:1000] for epoch, rows in list(found.items())[:3]}
    return training.draw_features(by_epoch, labels[:1000], model.settings["model"]["classes"])  # type: ignore[arg-type]


def classes_of(artifact: Artifact, store: Store) -> list[str]:
    """The names of its model's outputs: its own, or else the data's, if those were taken in order."""
    model, dataset = (store.ancestor(artifact, kind) for kind in ("model", "dataset"))
    if model and are_names(own := model.settings["model"]["classes"]):
        return own
    names = dataset.settings["classes"] if dataset else []
    by_order = not all(name.removeprefix("n").isdecimal() for name in names)
    return names if by_order else []


def _of_training(model: Artifact) -> dict[str, Figure]:
    if not (history := read_history(model)):
        return {}
    epochs = {name: scores["epoch"] for name, scores in model.results.get("checkpoints", {}).items()}
    chosen = model.settings.get("checkpoint", "")
    figures = {"training": training.draw_curves(history, epochs, chosen)}
    if all(history.get(f"strategy/{key}", history["epoch"][:0]).any() for key in ("eps", "step_size", "steps")):
        norm = (model.settings["recipe"].get("budget") or {}).get("norm", STANDARD.norm)
        figures["strategy"] = training.draw_strategy(history, norm)
    if len(history["epoch"]) > 1:
        floor = model.settings["recipe"].get("min_clean_accuracy")
        figures["trade-off"] = training.draw_trade_off(history, epochs.get(chosen, 0), floor)
    return figures


def _of_detector(detector: Artifact) -> Figure:
    attacks = {name: scores for name, scores in read_fit_scores(detector).items() if name != "clean"}
    thresholds, is_kl = read_thresholds(detector), detector.settings["method"] in OF_ONE_TRANSFORM
    return detection.draw_scores(thresholds.reference, attacks, thresholds, is_kl=is_kl)


def _of_evaluation(evaluation: Artifact, store: Store) -> dict[str, Figure]:
    result = read_evaluation(evaluation)
    figures = {"classes": robustness.draw_by_class(result, classes_of(evaluation, store))}
    if result.corruptions:
        figures["corruptions"] = corruptions.draw_corruptions(result.corruptions)
    if result.curves:
        figures["curve"] = robustness.draw_curves(result)
    if (detector := store.ancestor(evaluation, "detector")) and result.scores is not None:
        report = in_report(result.keys, read_seen_keys(detector))
        attacks = {
            name: column.scores[report & result.broken_by(column)]
            for name, column in result.columns.items()
            if column.scores is not None
        }
        if report.any():
            thresholds, is_kl = read_thresholds(detector), detector.settings["method"] in OF_ONE_TRANSFORM
            figures["scores"] = detection.draw_scores(result.scores[report], attacks, thresholds, is_kl=is_kl)
    return figures
