"""The successful adversarial examples that a transformation is chosen against."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from traso.attacks.methods import Attack, plan_attacks
from traso.attacks.verify import Block, generate
from traso.budget import Budget
from traso.callbacks import Progress
from traso.data.images import Images
from traso.evaluation.run import AdversarialSet
from traso.runtime import Runtime

# Fewer examples than this would choose by chance.
ENOUGH = 20
_STRONG = 4


def given_examples(
    runtime: Runtime, fit: Images, sets: Sequence[AdversarialSet], most: int, seed: int
) -> dict[str, Tensor]:
    """By attack family, so that four strengths of one attack weigh as much as one of another."""
    families: dict[str, list[AdversarialSet]] = {}
    for stored in sets:
        families.setdefault(re.sub(r"(-\d+)?(/.*)?$", "", stored.name, count=1), []).append(stored)
    found = {}
    for family, members in families.items():
        examples = []
        for stored in members:
            sources = fit.at_rows(stored.images.index).sample(-(-most // len(members)), seed)
            if len(sources):
                pixels = replace(stored.images, index=sources.index).read(runtime.device)
                examples.append(pixels[Block.of(runtime, sources).judge(pixels)["success"]])
        if sum(map(len, examples)):
            found[family] = torch.cat(examples)
    return found


def own_examples(runtime: Runtime, fit: Images, budget: Budget, seed: int, progress: Progress) -> dict[str, Tensor]:
    """Weak attacks for the upper threshold and strong ones for the lower, around the model's budget."""
    strong = replace(budget, eps=_STRONG * budget.eps if budget.norm == "l2" else min(_STRONG * budget.eps, 1.0))
    attacks: list[Attack] = plan_attacks(["fgsm", "pgd-20", "cw", "deepfool"], [budget])
    attacks += [replace(attack, name="strong-pgd-20") for attack in plan_attacks(["pgd-20"], [strong])]
    found = {}
    for attack in attacks:
        blocks = generate(runtime, fit, attack, seed=seed, progress=progress)
        examples = torch.cat([block["images"][block["success"]] for block in blocks])
        if len(examples):
            found[f"own {attack.name}"] = examples.to(runtime.device)
    return found
