"""`traso sweep`."""

from pathlib import Path
from typing import Annotated

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.cli.output.terminal import Table
from traso.disk import check_writable
from traso.errors import InputError

_FORMATS, _SWEEP = (".png", ".svg", ".pdf"), "Sweep"
_TRANSFORMS = "As for calibrate, or with a range: translate:1..7, scale:1.1..2.3..0.2. By default the paper's."


@step_command("sweep", writes="sweep", takes=("model", "data", "adversarial"))
def command(
    step: Step,
    transform: Annotated[list[str] | None, option(_TRANSFORMS, _SWEEP, "SPECS")] = None,
    examples: Annotated[
        int, option("Images for each of the paper's sixteen attacks, if no sets are given.", _SWEEP, min=1)
    ] = 50,
    plot: Annotated[Path | None, option("Draw the ROC curves, as .png, .svg or .pdf.", options.OUTPUT, "FILE")] = None,
) -> Outcome:
    """Compare transformations and their strengths against each attack, by ROC curve and AUC.

    Example: traso sweep --model model.h5 --data cifar10 --transform translate:1..7 --plot roc.png
    """
    from traso.cli.figures.detection import draw_sweep
    from traso.cli.figures.style import styled
    from traso.detect.evaluation import sweep as sweeping
    from traso.store.kinds.sweep import write_sweep

    transforms = sweeping.parse_sweep(options.words(transform))
    if plot and (plot.suffix.lower() not in _FORMATS or plot.is_dir()):
        raise InputError(f"--plot takes the name of a file that ends in {', '.join(_FORMATS)}.")
    if plot:
        check_writable(plot)
    found = sweeping.sweep(step.inputs.model, step.inputs.dataset, transforms, step.inputs.sets(), examples, step)
    families = list(found[transforms[0]].families)
    with step.output("sweep") as writer:
        write_sweep(writer, found)
    if plot:
        with step.file(plot) as draft, styled():
            draw_sweep({str(name): own for name, own in found.items()}).savefig(draft, format=plot.suffix[1:].lower())
    rows = []
    for name, own in found.items():
        areas = [own.auc(family).value for family in families] + [own.mean_auc(rule) for rule in sweeping.RULES]
        rows.append([name, *(f"{area:.2f}" for area in areas)])
    caption = (
        "The lower threshold is fixed at 2.5% of the fit part, and the upper one is swept. Single has no lower "
        "threshold. Two-sided ranks a distance in its nearer tail. To choose, use `traso calibrate`."
    )
    return Outcome(writer.results, [Table("AUC", ["", *families, "mean", "single", "two-sided"], rows, caption)])
