"""Every detector at a guaranteed 5% of false positives, on report images.

python -m benchmarks.detection MODEL.h5 --data SOURCE [--only NAME] [--count 150] [--adaptive 40]

The rivals and the dual threshold are fitted on the paper's attacks on the fit part. `fused` makes its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torchvision.transforms.v2.functional import jpeg

from benchmarks.measuring import print_header, print_row
from traso.attacks.methods import plan_attacks
from traso.attacks.suites import paper_detection
from traso.data.sources import read_dataset
from traso.detect.calibration import calibrator as calibration
from traso.detect.calibration import parts
from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.calibration.thresholds import Thresholds
from traso.detect.detector import Detector
from traso.detect.detectors.methods import METHODS, DetectionMethod
from traso.detect.evaluation.curves import AUROC
from traso.detect.evaluation.guarded import evaluate_adaptive
from traso.detect.evaluation.performance import in_report
from traso.detect.evaluation.sweep import Distances
from traso.evaluation.run import evaluate
from traso.models.pairing import images_for
from traso.rates import Rate
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.steps.context import Context
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.model import read_model
from traso.threats import STANDARD, Linf, Threat

FAMILIES = ("fgsm", "bim", "pgd", "cw", "deepfool")
_FITTED_ON = ("fgsm", "pgd", "cw", "deepfool")
DETECTORS: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in METHODS} | {
    f"fused-without-{out}": ("fused", {"fit_attacks": [name for name in _FITTED_ON if name != out]})
    for out in _FITTED_ON
}
_PAPER_FPR = 0.065


class _Remembering(Fitting):
    """Several detectors ask for the same examples."""

    def attack(self, name: str, budget: Threat, rows: Tensor, **settings: Any) -> Examples:
        made, key = vars(self).setdefault("made", {}), repr((name, budget, rows.tolist(), settings))
        return made[key] if key in made else made.setdefault(key, super().attack(name, budget, rows, **settings))


def subjects(report: Fitting, count: int, everything: bool) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """For each table, the successful examples of each column."""

    def pixels(families: dict[str, Examples]) -> dict[str, Tensor]:
        return {name: families[name].images for name in FAMILIES if name in families}

    def small(quantize: bool) -> dict[str, Tensor]:
        budgets = [Linf(levels / 255, quantize=quantize) for levels in (8, 2)]
        attacks = [attack for budget in budgets for attack in plan_attacks(["fgsm", "pgd"], [budget])]
        return {f"{a.name} {a.budget}": e for a in attacks for e in pixels(report.by_family([a], 3 * count)).values()}

    yield "The paper's attacks", pixels(report.by_family(paper_detection([STANDARD]), count))
    if everything:
        yield "Small budgets", small(False)
        rounded = report.by_family(paper_detection([Linf(STANDARD.eps, quantize=True)]), count // 2)
        yield "With --quantize", pixels(rounded) | small(True)
        clean = report.images[: 3 * count]
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean.device)
        noisy = {f"noise {n}/255": (clean * 255 + n * noise).round().clamp(0, 255) / 255 for n in (2, 8)}
        yield "Harmless", noisy | {"JPEG 75": jpeg((clean.cpu() * 255).round().byte(), 75).to(clean) / 255}


@keeping_freed_memory()
def main(
    model: Path,
    data: str = "cifar10",
    device: str = "cpu",
    only: Annotated[list[str] | None, typer.Option()] = None,
    count: Annotated[int, typer.Option(help="Images for each of the sixteen settings.")] = 100,
    adaptive: Annotated[int, typer.Option(help="Images for the adaptive attack.")] = 30,
    fit_images: Annotated[int | None, typer.Option(help="A sample of the fit part, for a slow model.")] = None,
    clean_images: int = 1000,
    max_passes: int | None = None,
    everything: Annotated[bool, typer.Option(help="Also small budgets, --quantize and harmless noise.")] = True,
) -> None:
    classifier = read_model(Artifact.open(model))
    images = images_for(classifier, read_dataset(data))
    runtime, cut = Runtime(classifier, images, RuntimeOptions(device)), parts.of_test_split(images, Context())
    held, reported = cut.calibration, images[in_report(images.keys, cut.kept_out)]
    fitting = _Remembering(runtime, partial((cut.fit or images[:0]).sample, fit_images, 0))
    report = Fitting(runtime, lambda: reported)
    paper_examples = cache(lambda: fitting.by_family(paper_detection([STANDARD]), count))
    tables = dict(subjects(report, count, everything))
    sample = reported.sample(2 * adaptive, seed=0)
    rows: dict[str, list[list[object]]] = {title: [] for title in (*tables, "AUC")}

    def add_rows(name: str, detector: Detector, clean: Tensor, scores: dict[str, dict[str, Tensor]], more: str) -> None:
        for title, columns in scores.items():
            rates = [Rate.of(detector.thresholds.flags(values)).value or 0 for values in columns.values()]
            rows[title].append([name, *(f"{100 * rate:.1f}" for rate in (*rates, mean(rates)))])
        rows["The paper's attacks"][-1] += [
            f"{100 * float(detector.thresholds.flags(clean).double().mean()):.1f}",
            more,
        ]
        print(*rows["The paper's attacks"][-1], sep=" | ", flush=True)

    for name in only or DETECTORS:
        method, settings = DETECTORS[name]
        if method in ("dual", "single", "kd-bu", "mahalanobis", "margin"):
            fitting.examples = paper_examples()
        limit = {"max_passes": max_passes} if method == "fused" else {}
        fitted = calibration.fit(DetectionMethod.named(method), fitting, settings | limit)
        found = calibration.calibrate(runtime, fitted, held)
        detector, clean = found.detector(0.05), fitted.scores(runtime, report.images[:clean_images])
        wanted = list(tables)[: 1 if settings else None]
        scores = {t: {column: fitted.scores(runtime, x) for column, x in tables[t].items()} for t in wanted}
        evaded = ""
        if adaptive and not settings:
            ordinary = evaluate(runtime, sample, [], [STANDARD], scorer=partial(detector.scores, runtime))
            attacked = evaluate_adaptive(runtime, detector, sample, ordinary, adaptive, Context())
            evaded = f"{int(attacked.evaded.sum())}/{len(attacked.evaded)}" if attacked else ""
        add_rows(name if settings else str(fitted), detector, clean, scores, evaded)
        paper, suspicion = scores["The paper's attacks"], detector.thresholds.suspicion
        areas = {name: [AUROC.of(suspicion(clean), suspicion(values)) for values in paper.values()]}
        if name == "dual":
            share = detector.thresholds.lower_count / (
                detector.thresholds.lower_count + detector.thresholds.upper_count
            )
            wider = Thresholds.place(found.scores, round(_PAPER_FPR * (len(found.scores) + 1)), share)
            first = {"The paper's attacks": paper}
            add_rows("dual, aiming at 6.5%", replace(detector, thresholds=wider), clean, first, "")
            add_rows("dual, --criterion score", found.detector(criterion="score"), clean, first, "")
            curves = Distances(fitted.fit_scores["clean"], clean, paper)
            areas["dual, the paper's curve"] = [curves.auc(family) for family in paper]
        rows["AUC"] += [[key, *own, f"{mean(area.value for area in own):.3f}"] for key, own in areas.items()]
        for row in rows["AUC"][-len(areas) :]:
            print("AUC", *row, sep=" | ", flush=True)

    for title, own in rows.items():
        columns = [f"{key} ({len(pixels)})" for key, pixels in tables.get(title, tables["The paper's attacks"]).items()]
        more = [f"FPR ({len(report.images[:clean_images])})", "Adaptive"] * (title == "The paper's attacks")
        print_header(title, *columns, "Mean", *more)
        for row in own:
            print_row(row)


if __name__ == "__main__":
    typer.run(main)
