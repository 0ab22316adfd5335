"""`traso calibrate-thresholds`, or `traso calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import number_option, option
from traso.cli.output.terminal import Table, percent
from traso.errors import InputError, blame_input, check_choice

if TYPE_CHECKING:
    from traso.detect.detector import Detector

_THRESHOLDS, _METHOD = "Thresholds", "Method"
_METHODS = "dual (default), single, fused, fs, kd-bu, nss, dnr, sfad, mahalanobis, margin or FILE.py:NAME."
_VARIATION = (
    "For fused: by default noise, codecs, resizing, sharpening and exposure are harmless. "
    "--no-variation catches more, for one fixed camera."
)
_TRANSFORM = (
    "For dual and single: KIND[:VARIANT][:STRENGTH], such as translate:4, of the kinds noise, smooth, bit-depth, "
    "compress, translate, flip, rotate, shear, scale, dither and degrain; or a few, joined by +. "
    "By default the best on the fit part."
)


@step_command("calibrate", writes="detector", takes=("model", "data", "adversarial", "detector"))
def command(
    step: Step,
    fpr: Annotated[
        float | None, number_option("The false-positive rate to guarantee. 0.05 by default.", _THRESHOLDS)
    ] = None,
    criterion: Annotated[str, option("fpr, or score for the paper's rule, which takes no --fpr.", _THRESHOLDS)] = "fpr",
    calibration_images: Annotated[
        Path | None, option("Clean images from production, all to calibrate on.", options.INPUTS, "DIR")
    ] = None,
    method: Annotated[str | None, option(_METHODS, _METHOD)] = None,
    transform: Annotated[str | None, option(_TRANSFORM, _METHOD)] = None,
    layers: Annotated[
        list[str] | None, option("Layers to take features from. By default found.", _METHOD, "NAMES")
    ] = None,
    max_passes: Annotated[
        int | None, option("For fused: the most passes an image. 3, or 4 if hardened.", _METHOD)
    ] = None,
    fit_attacks: Annotated[
        list[str] | None, option("For fused: some of fgsm, pgd, cw and deepfool.", _METHOD, "NAMES")
    ] = None,
    variation: Annotated[
        bool | None, option(_VARIATION, _METHOD, name="--variation/--no-variation", show_default=False)
    ] = None,
    eps: options.OneEps = None,
    norm: options.Norm = None,
) -> Outcome:
    """Make a detector whose false-positive rate is guaranteed.

    Example: traso calibrate --model model.h5 --data cifar10 --fpr 0.05 --method fused
    """
    from traso.cli.framework.stored_scores import StoredScores, given_detector
    from traso.data.files import read_listing
    from traso.data.folders import list_unlabelled
    from traso.detect.calibration.calibrator import CRITERIA
    from traso.detect.calibration.step import calibrate, recalibrate
    from traso.detect.detectors.methods import DetectionMethod
    from traso.steps.request import Budgets
    from traso.store import trust
    from traso.store.kinds.detector import read_calibration, read_detector, write_detector

    if check_choice(criterion, CRITERIA, "criterion") == "score" and fpr is not None:
        raise InputError("--criterion score finds its own false-positive rate. Leave --fpr out.")
    inputs, fpr, production = step.inputs, 0.05 if fpr is None else fpr, None
    given: dict[str, object] = {"transform": transform, "layers": options.words(layers)}
    given |= {"fit_attacks": options.words(fit_attacks), "max_passes": max_passes, "variation": variation}
    settings = {key: value for key, value in given.items() if value not in (None, "", [])}
    if calibration_images:
        production = read_listing(list_unlabelled(calibration_images), step.progress, skip=step.asked.skips_broken)
    # A budget in traso.toml is meant for every step, and is no reason to make a given detector anew.
    new_budget = any(step.asked.values[key] is not None for key in {"eps", "norm"} - step.asked.from_file)
    if earlier := given_detector(step, changes=bool(method or settings or new_budget)):
        calibration, recorded = read_calibration(earlier), {key: earlier.settings.get(key) for key in ("seed", "limit")}
        if criterion == "score" and not calibration.fitted.fit_scores:
            raise InputError(f"{earlier.name} holds no scores of attacks. Name its --method in place of the detector.")
        if production:
            calibration = recalibrate(inputs.model, read_detector(earlier), production, fpr, step)
    else:
        named, model = DetectionMethod.named(method or "dual"), inputs.model
        if named.source:
            trust.remember(named.source)
        dataset, sets = (None, []) if production and not inputs.has_dataset else (inputs.dataset, inputs.sets())
        budget = Budgets([] if eps is None else [eps], norm).one(model)
        recall = StoredScores(step, named, criterion, repr(budget))
        calibration = calibrate(
            model, dataset, named, settings, step,
            budget=budget, fpr=fpr, criterion=criterion, sets=sets, production=production, recall=recall,
        )  # fmt: skip
        recorded = {"asked": recall.asked}
    detector = calibration.detector(fpr, criterion)
    step.name_run(str(detector.fitted))
    with step.output("detector") as writer:
        write_detector(writer, calibration, detector.thresholds)
        writer.settings |= {"fpr": fpr if criterion == "fpr" else None, "criterion": criterion} | recorded
        writer.results["calibration_fpr"] = float(detector.thresholds.flags(calibration.scores).double().mean())
    return Outcome(writer.results, _tables(detector, writer.results["calibration_fpr"]))


def _tables(detector: Detector, flagged: float) -> list[Table]:
    thresholds, scorer = detector.thresholds, detector.fitted.scorer
    lower = f"{thresholds.lower:.3g} " if thresholds.lower_count else "up "
    rows: list[list[object]] = [["method", detector.fitted], ["benign scores", f"{lower}to {thresholds.upper:.3g}"]]
    if detector.fitted.layers:
        rows.append(["layers", ", ".join(detector.fitted.layers)])
    rows += [["calibration images", f"{len(thresholds.reference)}, of which {flagged:.2%} lie outside"]]
    rows += [["false-positive rate", f"at most {thresholds.fpr_bound:.2%}, with 95% confidence"]]
    if thresholds.varied:
        rows.append(["also after", ", ".join(thresholds.varied)])
    tables = [Table("Detector", ["", ""], rows)]
    if finalists := getattr(scorer, "finalists", []) if not detector.fitted.method.source else []:
        with blame_input("The detector's finalists are not valid"):
            best = [[name, percent(share), percent(tpr)] for name, share, tpr in finalists[:5]]
        caption = "At 5% false positives, on the images that chose. `traso evaluate` reports on others."
        tables.append(Table("Best on the fit part", ["transformation", "lower tail's share", "caught"], best, caption))
    return tables
