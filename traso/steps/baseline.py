"""The part of the evaluation step that compares with a baseline: a model, or an evaluation of one."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import nn

from traso.attacks.findings import FINDINGS
from traso.attacks.methods import Attack
from traso.data.dataset import Dataset, Files
from traso.data.images import Images
from traso.data.labels import are_names
from traso.errors import InputError
from traso.evaluation import matching, run
from traso.evaluation.comparison import BaselineComparison, Paired
from traso.evaluation.matching import UNPAIRED
from traso.evaluation.result import Evaluation
from traso.models.classifier import Classifier
from traso.steps.access import check_same_attacker, most_access
from traso.steps.context import Context, Data, held_out_images, paired_runtime
from traso.steps.request import AttackRequest, fingerprint
from traso.threats import Threat
from traso.threats.attacker import gives

log = logging.getLogger(__name__)
# Returns an evaluation that was kept and that the first function accepts; else that of the second, which it keeps.
Keeper = Callable[[Callable[[Evaluation], bool], Callable[[], Evaluation]], Evaluation]
_OF_ANY_FIGURE = ("one_answer", "near_chance")


@dataclass(frozen=True, kw_only=True)
class Baseline(ABC):
    name: str = "the baseline"
    notes: Sequence[str] = ()  # what the caller knows that sets it apart

    def plan_attacks(
        self, model: nn.Module, images: Images, request: AttackRequest, known: Sequence[Threat]
    ) -> tuple[list[Attack], list[Threat]]:
        """Plan the model's attacks and budgets."""
        return request.plan(model, images, "ensemble", known)

    @abstractmethod
    def shared_images(self, model: nn.Module, data: Data, images: Images) -> Images:
        """Return those of the model's images on which the baseline can be compared."""

    @abstractmethod
    def measure(self, data: Data, images: Images, attacks: Sequence[Attack], budgets: Sequence[Threat]) -> Evaluation:
        """Return the baseline's verdicts on at least these images under these attacks, or refuse."""


@dataclass(frozen=True)
class EvaluatedBaseline(Baseline):
    """An evaluation. What the user leaves open follows it: the images, the budgets and the attacks."""

    result: Evaluation

    def plan_attacks(
        self, model: nn.Module, images: Images, request: AttackRequest, known: Sequence[Threat]
    ) -> tuple[list[Attack], list[Threat]]:
        earlier = self.result
        if earlier.budget.quantize and not request.budgets.eps:
            request = replace(request, budgets=replace(request.budgets, quantize=True))
        known = earlier.budgets if earlier.columns else known
        budgets = request.budgets_for(model, images, known)
        if earlier.columns and request.attacks != ["none"]:
            check_same_attacker("The baseline", earlier.budget.attacker, budgets[0].attacker)
        if request.attacks is not None or request.suite or request.settings:
            return request.plan(model, images, "ensemble", known)
        return matching.repeat_attacks(earlier, budgets), budgets

    def shared_images(self, model: nn.Module, data: Data, images: Images) -> Images:
        places = matching.places_in(self.result, images.keys, images.index)
        if not len(shared := images[places != UNPAIRED]):
            raise InputError(
                "The baseline was evaluated on other images: none is among these test images. "
                f"Use the data that it had, {matching.GIVE_THE_MODEL}."
            )
        matching.check_same_classes(self.result.labels[places[places != UNPAIRED]], shared.labels)
        if len(shared) < len(images):
            log.warning("Using the %d of %d test images that the baseline was evaluated on.", len(shared), len(images))
        return shared

    def measure(self, data: Data, images: Images, attacks: Sequence[Attack], budgets: Sequence[Threat]) -> Evaluation:
        theirs = matching.attacks_of(self.result)
        if attacks:
            matching.check_same_attacks(theirs, matching.described(attacks), budgets[-1])
        return self.result


@dataclass(frozen=True)
class ModelBaseline(Baseline):
    """A model, which meets the same images and attacks."""

    model: nn.Module
    context: Context
    keeper: Keeper = lambda fits, evaluate: evaluate()

    def shared_images(self, model: nn.Module, data: Data, images: Images) -> Images:
        # A data set's classes are matched to each model's outputs. Bare labels have to serve for both.
        names = [own.card.classes for own in (model, self.model) if isinstance(own, Classifier)]
        if isinstance(data, Images) and len({tuple(own) for own in names if are_names(own)}) > 1:
            raise InputError(
                "The baseline has other classes, or another order of them, so one list of labels cannot serve both. "
                "Evaluate it with its own labels, and give the result as `baseline`."
            )
        with _of_the_baseline():
            shared = images.at_rows(held_out_images(self.model, data).index)
        if not len(shared):
            raise InputError("The baseline was trained on all of these images. Give others.")
        return shared

    def measure(self, data: Data, images: Images, attacks: Sequence[Attack], budgets: Sequence[Threat]) -> Evaluation:
        # The adaptive attack is aimed at the other model's detector.
        attacks = [attack for attack in attacks if not attack.name.startswith("adaptive")]
        if attacks and any(budget.has_steps for budget in budgets):
            most = most_access(self.model, held_out_images(self.model, data))
            if not gives(most, budgets[0].attacker.access):
                raise InputError(f"The baseline gives only {most}. To attack both models alike, give `access` {most}.")

        def fits(kept: Evaluation) -> bool:
            has_images = bool(torch.isin(images.index, kept.source_index).all())
            return has_images and matching.attacks_of(kept) == matching.described(attacks)

        def evaluate() -> Evaluation:
            context = self.context
            with _of_the_baseline():
                own = held_out_images(self.model, data).at_rows(images.index)
                runtime = paired_runtime(self.model, data, own, context)
                journal = context.journal(runtime, "baseline", fingerprint(attacks), repr(budgets), own.index.tolist())
                return run.evaluate(
                    runtime, own, attacks, budgets, seed=context.seed, journal=journal,
                    progress=lambda job, done, total: context.progress(f"{job} the baseline", done, total),
                )  # fmt: skip

        return self.keeper(fits, evaluate)


def compare(
    result: Evaluation, earlier: Evaluation, baseline: Baseline, data: Data, max_drop: float | None
) -> BaselineComparison:
    """Pair the verdicts of the model with the baseline's, which `measure` gave."""
    places, budget = matching.places_in(earlier, result.keys, result.source_index), result.budget
    figures = {"clean": Paired(earlier.correct[places], result.correct)}
    if result.attacks and earlier.attacks:
        # Its adversarial sets were made for it, and the model never met them.
        attacked = earlier.with_columns(list(earlier.columns.values())[: len(earlier.attacks)])
        figures["robust"] = Paired(attacked.robust(budget)[places], result.robust(budget))
    lost = result.source_index[torch.stack([paired.lost for paired in figures.values()]).any(0)].tolist()
    files = data.splits["test"].images if isinstance(data, Dataset) else None
    names = {row: files.names[row] for row in lost} if isinstance(files, Files) else {}
    doubts, notes = list(_doubts(result, earlier, figures)), [*baseline.notes, *_notes(result, earlier, figures)]
    return BaselineComparison(
        baseline.name, result.source_index, result.labels, figures, doubts, notes, names, max_drop
    )


def log_comparison(comparison: BaselineComparison) -> None:
    for text in (*comparison.notes, *comparison.doubts):
        log.warning("Against the baseline: %s", text)
    if (gate := comparison.gate) is not None and gate.met:
        for text in gate.reasons:
            log.warning("`max_drop` is met, narrowly: %s", text)


def _doubts(result: Evaluation, earlier: Evaluation, figures: dict[str, Paired]) -> Iterator[str]:
    ours, theirs = set(result.findings), set(earlier.findings)
    robust = figures.get("robust")
    if result.budget.attacker.only_asks:
        # Both met the same attacker, so that is only a note.
        ours, theirs = ours - {"no_gradients"}, theirs - {"no_gradients"}
    # Releases before 0.4.0 did not record this finding.
    elif robust and robust.old.any() and not matching.has_thorough(matching.attacks_of(earlier), result.budget):
        theirs.add("without_ensemble")
    for key, finding in FINDINGS.items():
        if key in ours | theirs and finding.unreliable and (robust or key in _OF_ANY_FIGURE):
            whose = "both models" if key in ours & theirs else "the model" if key in ours else "the baseline"
            yield f"the figures of {whose} are unreliable. {finding.text}"


def _notes(result: Evaluation, earlier: Evaluation, figures: dict[str, Paired]) -> Iterator[str]:
    if len(result.labels) < len(earlier.labels):
        yield f"the baseline's figures are of {len(result.labels):,} of its {len(earlier.labels):,} images."
    if "robust" not in figures:
        if result.columns or earlier.columns:
            yield "no attack was run on both models, so only clean accuracy is compared."
        return
    if result.budget.attacker.only_asks:
        yield f"both models met an attacker with {result.budget.attacker}, which is no bound on one with gradients."
    more = matching.further_attacks(matching.attacks_of(earlier), matching.attacks_of(result), result.budget)
    more += ["its adversarial sets"] if len(result.columns) > len(result.attacks) else []
    if more:
        yield f"only the model met {', '.join(more)}, which can count against it."
    if len(earlier.columns) > len(earlier.attacks):
        yield "the baseline's adversarial sets are left out."
    if not (figures["robust"].old | figures["robust"].new).any():
        yield f"neither model has a robust image at {result.budget}. A smaller budget would tell them apart."


@contextmanager
def _of_the_baseline() -> Iterator[None]:
    """Say which of the two models a refusal is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In the baseline: {error}") from error
