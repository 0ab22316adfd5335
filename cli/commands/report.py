"""`traso report`."""

import logging
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from traso.cli.framework import options
from traso.cli.framework.frame import Outcome, Step, step_command
from traso.cli.framework.options import option
from traso.cli.output.text_files import check_unedited, note_written, write_text
from traso.errors import InputError, check_choice

if TYPE_CHECKING:
    from traso.store.hdf5 import Artifact

log = logging.getLogger(__name__)
_OUT = "A .html file, or the tables alone as .md, .csv or .tex. Can be repeated. By default report.html."
_UPLOAD = "Give a tracking server the whole page, with your images and paths."


@step_command("report", writes=None)
def command(
    step: Step,
    artifacts: Annotated[
        list[str] | None,
        Argument(help="Any artifacts, or -. By default the whole store, or all of --experiment.", show_default=False),
    ] = None,
    out: Annotated[list[Path] | None, option(_OUT, options.OUTPUT, "FILE")] = None,
    title: Annotated[str, option("Of the page.", options.OUTPUT)] = "Robustness report",
    gallery: Annotated[bool, option("Show some of the images themselves.", options.OUTPUT)] = True,
    upload: Annotated[bool, option(_UPLOAD, options.TRACKING, name="--upload")] = False,
) -> Outcome:
    """Write one HTML page of results, with all that they were made from.

    Example: traso report --out report.html --out tables.tex
    """
    from traso.cli.report import formats, page
    from traso.cli.report.baselines import against_baselines
    from traso.cli.report.collection import Collection
    from traso.cli.report.comparisons import compare

    paths = out or [Path("report.html")]
    for path in paths:
        check_choice(path.suffix.lower(), [*formats.FORMATS, ".html", ".htm"], "ending of --out:")
        check_unedited(path, step.store.root, "report")
    found = Collection.of(_chosen(step, artifacts or []), step.store)
    step.name_run(f"of {len(found.artifacts)} artifacts")
    tables, against = compare(found), list(against_baselines(found))
    for hint in (hint for table in tables for hint in table.hints):
        log.warning("%s", hint)
    composed = cache(lambda: page.compose(title, found, tables, against, gallery, step.progress))
    for path in paths:
        form = formats.FORMATS.get(path.suffix.lower())
        if form and not tables:
            raise InputError(f"These artifacts give no table for {path}. Give an evaluation or an adversarial set.")
        with step.file(path) as draft:
            write_text(draft, form.write(tables, against) if form else page.html(composed()))
            note_written(draft, step.store.root)
        if form or upload or not step.tracker.is_remote:
            step.tracker.log_file(path)
        else:
            step.tracker.log_text(path.name, lambda: page.html(page.for_server(composed())))
    metrics = {"artifacts": len(found.artifacts), "tables": len(tables)}
    return Outcome(metrics, list(formats.plain_tables(tables, against)))


def _chosen(step: Step, references: list[str]) -> list[Artifact]:
    if references:
        named = [step.store.get(reference) for reference in references if reference != "-"]
        return [step.inputs.use(artifact) for artifact in (*step.inputs.piped, *named)]
    experiment = None if "experiment" in step.asked.from_file else step.asked.experiment
    found = (step.store.of_experiment(experiment) if experiment else step.store.newest_first())[::-1]
    step.store.check_all_read("the figures could be too high without it")
    if not found:
        where = f"of the experiment {experiment!r} " if experiment else ""
        raise InputError(f"There are no artifacts {where}in {step.store.root}. Name some, or a --store.")
    return found
