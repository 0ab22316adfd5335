"""`traso calibrate-thresholds`, or `traso calibrate`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table, percent

if TYPE_CHECKING:
    from traso.cli.step import Step

_TRANSFORM = (
    "KIND[:VARIANT][:STRENGTH], such as translate:4, of the kinds noise, smooth, bit-depth, compress, translate, "
    "flip, rotate, shear and scale. By default the best on the fit part."
)


@step_command("calibrate", writes="detector", takes=("model", "data", "adversarial"))
def calibrate(
    step: "Step",
    fpr: Annotated[float, options.number_option("The false-positive rate to guarantee, with 95% confidence.")] = 0.05,
    transform: Annotated[str | None, Option(help=_TRANSFORM)] = None,
    method: Annotated[str, Option(help="dual, or single for the upper threshold alone.")] = "dual",
) -> Outcome:
    """Make a detector whose false-positive rate is guaranteed.

    Example: traso calibrate --model model.h5 --data cifar10 --fpr 0.05
    """
    from traso.detect import calibration
    from traso.detect.transforms import Transform
    from traso.store.detector import write_detector

    chosen = Transform.parse(transform) if transform else None
    images, sets = step.inputs.test_images().sample(step.limit, step.seed), step.inputs.sets()
    result = calibration.calibrate(
        step.runtime(images),
        images,
        fpr=fpr,
        method=method,
        transform=chosen,
        sets=sets,
        budget=step.inputs.budgets([], None, sets)[-1],
        seed=step.seed,
        progress=step.progress,
    )
    with step.output("detector") as writer:
        write_detector(writer, result)
        writer.settings["method"] = method
    thresholds = result.detector.thresholds
    rows: list[list[object]] = [
        ["transformation", result.detector.transform],
        ["benign distances", f"{thresholds.lower:.3g} to {thresholds.upper:.3g}"],
        [
            "calibration images",
            f"{len(result.distances)}; the thresholds are ranks {thresholds.lower_count} and −{thresholds.upper_count}",
        ],
        ["false-positive rate", f"at most {thresholds.fpr_bound:.2%}, with 95% confidence"],
    ]
    tables = [Table("Detector", ["", ""], rows)]
    if len(result.finalists) > 1:
        best = [[choice.transform, percent(choice.lower_share), percent(choice.tpr)] for choice in result.finalists[:5]]
        caption = "These images chose the transformation. `traso evaluate` reports on others."
        tables.append(Table("Best on the fit part", ["transformation", "lower tail's share", "caught"], best, caption))
    return Outcome(writer.results, tables)
