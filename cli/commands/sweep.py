"""`traso sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from traso.cli import options
from traso.cli.frame import Outcome, step_command
from traso.cli.terminal import Table
from traso.errors import InputError

if TYPE_CHECKING:
    from traso.cli.step import Step

_TRANSFORMS = "As for calibrate, or with a range: translate:1..7, scale:1.1..2.3..0.2. By default the paper's."


@step_command("sweep", writes="sweep", takes=("model", "data", "adversarial"))
def sweep(
    step: "Step",
    transform: Annotated[list[str] | None, Option(metavar="SPECS", help=_TRANSFORMS)] = None,
    examples: Annotated[
        int, Option(min=1, help="Images for each of the paper's sixteen attacks, if no sets are given.")
    ] = 50,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the ROC curves, as .png, .svg or .pdf.", rich_help_panel=options.OUTPUT),
    ] = None,
) -> Outcome:
    """Compare transformations and their strengths against each attack, by ROC curve and AUC.

    Example: traso sweep --model model.h5 --data cifar10 --transform translate:1..7 --plot roc.png
    """
    from traso.attacks.suites import paper_detection
    from traso.cli.plots import FORMATS, draw_sweep
    from traso.data.splits import detector_part
    from traso.detect import sweep as sweeping
    from traso.detect.fitting import Fitting
    from traso.store.sweep import write_sweep

    transforms = sweeping.parse_sweep(options.words(transform))
    if plot and (plot.suffix.lower() not in FORMATS or plot.is_dir()):
        raise InputError(f"--plot takes the name of a file that ends in {', '.join(FORMATS)}.")
    images, sets = step.inputs.test_images().sample(step.limit, step.seed), step.inputs.sets()
    runtime = step.runtime(images)
    fit, report = (
        Fitting(runtime, lambda part=part: detector_part(images, part), own, seed=step.seed, progress=step.progress)  # type: ignore[misc]
        for part, own in (("fit", ()), ("report", sets))
    )
    families = report.given if sets else report.by_family(paper_detection(step.inputs.budgets([], None)), examples)
    found = sweeping.sweep(runtime, transforms, fit, report, families)
    with step.output("sweep") as writer:
        write_sweep(writer, found)
    if plot:
        draw_sweep(found, plot)
    rows = [
        [
            name,
            *(f"{own.auc(family).value:.2f}" for family in families),
            *(f"{own.mean_auc(r):.2f}" for r in sweeping.RULES),
        ]
        for name, own in found.items()
    ]
    caption = (
        "The lower threshold is fixed at 2.5% of the fit part, and the upper one is swept. Single has no lower "
        "threshold. Two-sided ranks a distance in its nearer tail. To choose, use `traso calibrate`."
    )
    return Outcome(writer.results, [Table("AUC", ["", *families, "mean", "single", "two-sided"], rows, caption)])
