"""What a detector adds in front of a hardened model, under the ensemble and under the attack that knows it.

python -m benchmarks.hardened_detection MODEL.h5 DETECTOR.h5 [DETECTOR.h5 ...] --data SOURCE [--eps 8/255]

All detectors meet the same examples of the same report images.
"""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import traso
from benchmarks.measuring import print_header, print_row
from traso.data.sources import read_dataset
from traso.detect.calibration import parts
from traso.detect.evaluation.performance import in_report
from traso.models.pairing import images_for
from traso.rates import Rate
from traso.steps.context import Context

_ATTACKS = ("fgsm", "pgd-20", "ensemble")


def main(
    model: Path,
    detectors: list[Path],
    data: str = "cifar10",
    eps: str = "8/255",
    count: Annotated[int, typer.Option(help="Report images to attack. Those that are right count.")] = 450,
    clean: Annotated[int, typer.Option(help="Report images for the false positives.")] = 1000,
) -> None:
    classifier = traso.load_model(model)
    images = images_for(classifier, read_dataset(data))
    report = images[in_report(images.keys, parts.of_test_split(images, Context()).kept_out)]
    attacked, unchanged = ((part.read(), part.labels) for part in (report.sample(n, 0) for n in (count, clean)))
    sets = {name: traso.attack(classifier, *attacked, name, eps=eps) for name in _ATTACKS}
    caught = [f"Caught, {name}" for name in (*_ATTACKS, "ensemble in 8 bits", "ensemble after JPEG")]
    through = [f"Wrong and unflagged, {name}" for name in ("no detector", "ensemble", "worst of three", "adaptive")]
    print_header("Detector", "FPR", "Worst under a harmless change", *caught, *through)
    for path in detectors:
        evaluate = partial(traso.evaluate_guard, guard := traso.load_guard(path, model), attacks="none")
        alarms = evaluate(*unchanged).detector
        kind, worst = max(alarms.varied_fpr.items(), key=lambda entry: entry[1].count)
        rounded = evaluate(*attacked, adversarial=sets["ensemble"], quantize=True).detector.attacks["ensemble"]
        both = evaluate(*attacked, adversarial=list(sets.values()), adaptive_limit=count)
        found, ensemble = both.detector, both.detector.attacks["ensemble"]
        rates = [*(own.tpr for own in found.attacks.values()), rounded.tpr, ensemble.varied["jpeg"].tpr, found.fooled]
        rates += [ensemble.undetected, found.undetected, both.adaptive.undetected if both.adaptive else Rate(0, 0)]
        print_row([guard.detector.fitted, _cell(alarms.fpr), f"{_cell(worst)}, {kind}", *map(_cell, rates)])


def _cell(rate: Rate) -> str:
    return f"{100 * (rate.value or 0):.1f} ({rate.count}/{rate.total})"


if __name__ == "__main__":
    typer.run(main)
