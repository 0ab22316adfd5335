"""`traso calibrate-thresholds`, or `traso calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, step_command
from traso.cli.output.terminal import Table, percent
from traso.errors import InputError, blame_input, check_choice

if TYPE_CHECKING:
    from traso.cli.framework.step import Step
    from traso.detect.detector import Detector

_THRESHOLDS, _METHOD = "Thresholds", "Method"
_METHODS = "dual (default), single, fused, fs, kd-bu, nss, dnr, sfad, mahalanobis, margin or FILE.py:NAME."
_TRANSFORM = (
    "For dual and single: KIND[:VARIANT][:STRENGTH], such as translate:4, of the kinds noise, smooth, bit-depth, "
    "compress, translate, flip, rotate, shear and scale. By default the best on the fit part."
)


@step_command("calibrate", writes="detector", takes=("model", "data", "adversarial", "detector"))
def calibrate(
    step: "Step",
    fpr: Annotated[
        float | None, options.number_option("The false-positive rate to guarantee. 0.05 by default.", _THRESHOLDS)
    ] = None,
    criterion: Annotated[
        str, Option(help="fpr, or score for the paper's rule, which takes no --fpr.", rich_help_panel=_THRESHOLDS)
    ] = "fpr",
    calibration_images: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Clean images from production, all to calibrate on.", rich_help_panel=options.INPUTS
        ),
    ] = None,
    method: Annotated[str | None, Option(help=_METHODS, rich_help_panel=_METHOD)] = None,
    transform: Annotated[str | None, Option(help=_TRANSFORM, rich_help_panel=_METHOD)] = None,
    layers: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Layers to take features from. By default found.", rich_help_panel=_METHOD),
    ] = None,
    max_passes: Annotated[
        int | None, Option(help="For fused: forward passes an image. 10 by default.", rich_help_panel=_METHOD)
    ] = None,
    fit_attacks: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="For fused: some of fgsm, pgd, cw and deepfool.", rich_help_panel=_METHOD),
    ] = None,
) -> Outcome:
    """Make a detector whose false-positive rate is guaranteed.

    Example: traso calibrate --model model.h5 --data cifar10 --fpr 0.05 --method fused
    """
    from traso.cli.framework.calibration_run import Request, calibration_for
    from traso.detect.calibration.calibrator import CRITERIA
    from traso.store.kinds.detector import write_detector

    if check_choice(criterion, CRITERIA, "criterion") == "score" and fpr is not None:
        raise InputError("--criterion score finds its own false-positive rate. Leave --fpr out.")
    given = {"transform": transform, "layers": options.words(layers), "fit_attacks": options.words(fit_attacks)}
    settings = {key: value for key, value in given.items() if value}
    settings |= {} if max_passes is None else {"max_passes": max_passes}  # type: ignore[dict-item]
    request = Request(method, settings, 0.05 if fpr is None else fpr, criterion, calibration_images)
    calibration, recorded = calibration_for(step, request)
    detector = calibration.detector(request.fpr, criterion)
    step.name_run(str(detector.fitted))
    with step.output("detector") as writer:
        write_detector(writer, calibration, detector.thresholds)
        writer.settings |= {"fpr": request.fpr if criterion == "fpr" else None, "criterion": criterion} | recorded
        writer.results["calibration_fpr"] = float(detector.thresholds.flags(calibration.scores).double().mean())
    return Outcome(writer.results, _tables(detector, writer.results["calibration_fpr"]))


def _tables(detector: "Detector", flagged: float) -> list[Table]:
    thresholds, scorer = detector.thresholds, detector.fitted.scorer
    lower = f"{thresholds.lower:.3g} " if thresholds.lower_count else "up "
    rows: list[list[object]] = [["method", detector.fitted], ["benign scores", f"{lower}to {thresholds.upper:.3g}"]]
    rows += [["layers", ", ".join(detector.fitted.layers)]] * bool(detector.fitted.layers)
    rows += [["calibration images", f"{len(thresholds.reference)}, of which {flagged:.2%} lie outside"]]
    rows += [["false-positive rate", f"at most {thresholds.fpr_bound:.2%}, with 95% confidence"]]
    tables = [Table("Detector", ["", ""], rows)]
    if finalists := getattr(scorer, "finalists", []) if not detector.fitted.method.source else []:
        with blame_input("The detector's finalists are not valid"):
            best = [[name, percent(share), percent(tpr)] for name, share, tpr in finalists[:5]]
        caption = "At 5% false positives, on the images that chose. `traso evaluate` reports on others."
        tables.append(Table("Best on the fit part", ["transformation", "lower tail's share", "caught"], best, caption))
    return tables
