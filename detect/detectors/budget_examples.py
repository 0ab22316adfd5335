"""Examples to choose a transformation by, for a model that withstands attacks at its budget.

On such a model, the unbounded and the oversized attacks that a plain one is fitted on are the easy ones to catch, and
would choose a transformation that misses the examples within the budget.
"""

from dataclasses import replace

import torch

from traso.attacks.methods import strongest_attack
from traso.detect.calibration.fitting import ENOUGH, Examples, Fitting
from traso.models.outputs import predict

_PROBED, _WANTED = 32, 120
# A model counts as hardened if PGD fails on this share of the images that it gets right.
_STANDING = 0.15


def budget_examples(fitting: Fitting) -> dict[str, Examples] | None:
    """Attack the model at its budget until enough attacks succeed. Returns None for a plain model, or if few do."""
    budget, rows = fitting.budget, torch.arange(len(fitting.images))
    done = min(_PROBED, -(-len(rows) // 8))
    right = predict(fitting.runtime.logits(fitting.images[:done])).cpu() == fitting.labels[:done]
    # Most plain models already fall to a few steps.
    for attack in ("pgd-3", "pgd-20"):
        if len(found := fitting.attack(attack, budget, rows[:done])) >= (1 - _STANDING) * int(right.sum()):
            return None
    while len(found) < _WANTED and done < len(rows):
        more = rows[done : min(4 * done, _WANTED * done // max(1, len(found)) + _PROBED)]
        found, done = Examples.join([found, fitting.attack("pgd-20", budget, more)]), done + len(more)
    if len(found) < ENOUGH:
        return None
    # The ensemble spends its time on images that hold, so it gets those that are known not to. Files are 8-bit.
    as_files = replace(budget, quantize=budget.quantize or fitting.is_8_bit)
    families = {"own pgd-20": found, "own fgsm": fitting.attack("fgsm", budget, found.sources)}
    strongest = strongest_attack(budget).name
    families[f"own {strongest}"] = fitting.attack(strongest, as_files, found.sources)
    return {name: examples for name, examples in families.items() if len(examples)}
