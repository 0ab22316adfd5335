"""The sets of attacks that the two papers report."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from traso.attacks.methods import Attack, plan_attacks
from traso.threats import Linf, Threat


def paper_training(budgets: Sequence[Threat]) -> list[Attack]:
    """The columns of the TRA²SO tables, which are at L∞ 8/255."""
    return plan_attacks(["fgsm", "pgd-10", "pgd-20", "pgd-50", "autoattack", "cw"], budgets)


def paper_detection(budgets: Sequence[Threat]) -> list[Attack]:
    """The sixteen settings of the detection paper.

    It gives no step sizes or counts. It is read as holding DeepFool to each budget too, which makes sixteen.
    """
    strengths = [Linf(eps, budgets[0].quantize) for eps in (0.1, 0.2, 0.3)]
    attacks = plan_attacks(["fgsm", "bim"], strengths, {"step_size": 2 / 255})
    for budget in strengths:
        attacks += plan_attacks(["pgd"], [budget], {"steps": 40, "step_size": budget.eps / 30})
    (deepfool,) = plan_attacks(["deepfool"], strengths)
    attacks += [replace(deepfool, budget=budget) for budget in strengths]
    for confidence in (0.0, 0.5, 1.0, 1.5):
        (attack,) = plan_attacks(["cw"], strengths, {"confidence": confidence})
        attacks.append(replace(attack, name=f"cw/confidence-{confidence:g}"))
    return attacks


SUITES: dict[str, Callable[[Sequence[Threat]], list[Attack]]] = {
    "paper-training": paper_training,
    "paper-detection": paper_detection,
}
