"""What `--baseline` names, and the evaluations of it that the store keeps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

from traso import __version__
from traso.cli.framework.step import Step
from traso.cli.output.naming import model_name
from traso.errors import InputError
from traso.evaluation.result import Evaluation
from traso.steps.baseline import Baseline, EvaluatedBaseline, ModelBaseline
from traso.store.hdf5.artifact import Artifact, name_of
from traso.store.kinds.evaluation import read_evaluation, write_evaluation
from traso.store.kinds.model import read_card
from traso.store.workspace.catalog import note_use

log = logging.getLogger(__name__)


class StoredBaseline:
    """The baseline of a command. Make it before the step takes its data, which by default is the baseline's."""

    def __init__(self, step: Step, reference: str) -> None:
        self._step, resolver = step, step.inputs.resolver
        found = step.store.find(reference)
        if found and found.kind not in ("model", "evaluation"):
            raise InputError(f"--baseline needs a model or an evaluation, but {reference} is of kind {found.kind}.")
        dataset = step.store.ancestor(found, "dataset") if found and found.kind == "evaluation" else None
        if dataset and not resolver.given("dataset"):
            resolver.name(dataset)
        # First, or a baseline that is imported now would be the newest model in the store.
        self._compared = step.inputs.model_artifact
        if (named := found or resolver.find("model", reference)) is None:
            raise InputError("--baseline needs a model or an evaluation.")
        note_use(named)
        self.named = named
        self.evaluation = named if named.kind == "evaluation" else None  # of a model, once it has been measured

    def load(self) -> Baseline:
        step, named = self._step, self.named
        if named.kind == "model":
            self._own = own = step.on(named, step.inputs.dataset_artifact)
            notes = list(self._notes(named))
            return ModelBaseline(own.inputs.model, own, self._kept, name=self._name(named, named.digest), notes=notes)
        model, digest = step.store.ancestor(named, "model"), named.inputs["model"][0]
        notes = list(self._notes(model)) if model else []
        if (version := _version_of(named)) != __version__:
            notes.append(f"the baseline was evaluated by traso {version}, whose attacks may differ from today's.")
        return EvaluatedBaseline(read_evaluation(named), name=self._name(model, digest), notes=notes)

    def _name(self, model: Artifact | None, digest: str) -> str:
        if model is None:
            return name_of("model", digest)
        return model_name(model) + (f" ({digest[:6]})" if model_name(model) == model_name(self._compared) else "")

    def _notes(self, model: Artifact) -> Iterator[str]:
        if model.digest == self._compared.digest:
            yield "the baseline is this very model."
        sizes = [read_card(own).input_size for own in (model, self._compared)]
        if all(sizes) and sizes[0] != sizes[1]:
            yield "the two models take images of different sizes, so one budget is not quite the same threat to both."

    def _kept(self, fits: Callable[[Evaluation], bool], evaluate: Callable[[], Evaluation]) -> Evaluation:
        own, team = self._own, self._step.team
        if kept := team.broadcast(self._find(fits) if team.is_main_process else None):
            return kept
        result, saved = evaluate(), list[Artifact]()
        if team.is_main_process:
            with own.writing("evaluation", own.inputs.used, saved, on_the_way=True) as writer:
                writer.settings |= {"seed": own.seed, "limit": own.limit}
                write_evaluation(writer, result, result.metrics(), None)
            self.evaluation = saved[0]
        return result

    def _find(self, fits: Callable[[Evaluation], bool]) -> Evaluation | None:
        """Find an evaluation of the baseline alone on this data, by this release's attacks."""
        inputs = {artifact.kind: [artifact.digest] for artifact in self._own.inputs.used}
        for artifact in self._step.store.newest_first("evaluation"):
            own = {kind: digests for kind, digests in artifact.inputs.items() if kind != "evaluation"}
            # One that is damaged is made again.
            with suppress(InputError):
                if (own, _version_of(artifact)) == (inputs, __version__) and fits(kept := read_evaluation(artifact)):
                    log.info("The baseline's verdicts are those of %s.", artifact.name)
                    self.evaluation = artifact
                    return kept
        return None


def _version_of(artifact: Artifact) -> str:
    return artifact.provenance.get("versions", {}).get("traso", "of an unknown release")
