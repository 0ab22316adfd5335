"""Put each image through each attack, and keep only the verdicts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from traso.attacks.methods import Attack, column_names
from traso.attacks.verify import Arrays, Block, expected_gradients, take_findings
from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.images import Images
from traso.evaluation.reliability import assess
from traso.evaluation.result import Column, Evaluation, Varied
from traso.runtime import Runtime
from traso.runtime.collecting import Collected
from traso.threats import L2, STANDARD, Threat

# A detector's score for each image, from the images and their logits.
DetectorScores = Callable[[Tensor, Tensor], Tensor]
# Answers under each harmless change, from a block's source, its pixels, and if those are examples, which succeeded.
Varying = Callable[[Images, Tensor, Tensor | None], Mapping[str, Varied]]


@dataclass(frozen=True)
class AdversarialSet:
    """Examples made earlier. They keep their source images' rows, labels and keys."""

    name: str
    budget: Threat
    images: Images
    transfer: bool = False  # made on another model
    queries: Tensor | None = None  # that each image took of this model, if they were counted


def evaluate(
    runtime: Runtime,
    images: Images,
    attacks: Sequence[Attack],
    budgets: Sequence[Threat],
    sets: Sequence[AdversarialSet] = (),
    *,
    scorer: DetectorScores | None = None,
    varying: Varying | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
    journal: Journal = no_journal,
) -> Evaluation:
    """Judge every image under every attack and set.

    An image is left alone once it is broken, unless a `scorer` needs the finished example.
    """
    if budgets[0].quantize:
        sets = [replace(stored, budget=replace(stored.budget, quantize=True)) for stored in sets]
    # Examples from another model take no access to this one, so any attacker may have them.
    attacker = budgets[0].attacker
    sets = [replace(own, budget=replace(own.budget, attacker=attacker)) if own.transfer else own for own in sets]
    sources: list[Attack | AdversarialSet] = [*attacks, *sets]
    labels = column_names([(source.name, source.budget) for source in sources])
    # An example counts under any of the threats that allows it. The two norms are always recorded.
    measures = {own.norm: own for own in (STANDARD, L2(0), *(source.budget for source in sources), *budgets)}

    def clean(block: Callable[[], Block]) -> Arrays:
        return scored(block(), block().judge(block().images), is_clean=True)

    def attacked(block: Callable[[], Block], source: Attack | AdversarialSet) -> Arrays:
        if isinstance(source, Attack):
            return scored(block(), block().attack(source, seed, stop_early=scorer is None))
        stored = replace(source.images, index=block().source.index).read(runtime.device)
        arrays = block().judge(source.budget.project_and_round(stored, block().images))
        if source.queries is not None:
            arrays["queries"] = source.queries[torch.searchsorted(source.images.index, block().source.index)]
        return scored(block(), arrays)

    def scored(block: Block, arrays: Arrays, *, is_clean: bool = False) -> Arrays:
        pixels, logits = arrays.pop("images"), arrays.pop("logits")
        arrays |= {norm: threat.distance(pixels, block.images) for norm, threat in measures.items()}
        scores = {"scores": scorer(pixels, logits)} if scorer else {}
        if varying:
            arrays |= Varied.to_arrays(varying(block.source, pixels, None if is_clean else arrays["success"]))
        return {key: value.cpu() for key, value in (arrays | scores).items()}

    # Where broken images leave, about a third take every step.
    runtime.expect(len(images) * sum(map(expected_gradients, attacks)) / (1 if scorer else 3))
    findings: Counter[str] = Counter()
    parts = {label: Collected(len(images)) for label in (None, *labels)}
    pieces = runtime.blocks(images)
    done, total = 0, sum(map(len, pieces[runtime.team.rank :: runtime.team.size])) * len(parts)

    def verdicts_on(rows: Images) -> list[Arrays]:
        nonlocal done
        # Read only if something is left to do on it.
        block, verdicts = cache(partial(Block.of, runtime, rows)), []
        jobs = [partial(clean, block), *(partial(attacked, block, source) for source in sources)]
        for label, job in zip(parts, jobs, strict=True):
            verdicts.append(journal(f"{label} {int(rows.index[0])}", job))
            progress("evaluating", done := done + len(rows), total)
        return verdicts

    progress("evaluating", 0, total)
    for verdicts in runtime.team.share(verdicts_on, pieces):
        for blocks, arrays in zip(parts.values(), verdicts, strict=True):
            findings.update(take_findings(arrays))
            blocks.add(arrays)
    columns = {}
    for label, source in zip(labels, sources, strict=True):
        own = parts[label]
        distances, varied = {norm: own[norm] for norm in measures}, Varied.from_arrays(own)
        columns[label] = Column(
            source.budget, own["predictions"], distances, own.get("scores"), varied, own.get("queries")
        )
    predictions, scores = parts[None]["predictions"], parts[None].get("scores")
    result = Evaluation(images.index, images.keys, images.labels, predictions, scores, columns, list(budgets), {})
    attacked_at = [source.budget for source in sources if isinstance(source, Attack) or not source.transfer]
    found = assess(runtime, images, result, attacks, attacked_at, findings)
    described = [attack.describe() for attack in attacks]
    return replace(result, findings=found, attacks=described, varied=Varied.from_arrays(parts[None]))
