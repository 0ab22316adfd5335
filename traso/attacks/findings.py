"""What attacks and checks can find out about a model, in plain words."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str
    unreliable: bool = False


ONLY_ASKED = Finding(
    "The attacker could only ask the model. That is no bound on an attacker with gradients, who can break more images.",
    unreliable=True,
)
FINDINGS = {
    "margin_for_dlr": Finding("The model has too few classes for the DLR loss, so the logit margin was used."),
    "untargeted_for_dlr": Finding(
        "The model has too few classes for the targeted DLR loss, so AutoAttack ran untargeted DLR in its place "
        "(three classes) or cross-entropy alone (two)."
    ),
    "bypassed": Finding(
        "Some operation of the model cuts its gradients off, or spoils them. The attacks went around it."
    ),
    "masked": Finding(
        "The model masks its gradients: they are zero, or do not predict what it does. Attacks that follow them "
        "can miss examples, so the true accuracy may be lower.",
        unreliable=True,
    ),
    "no_gradients": ONLY_ASKED,
    "zero_gradients": Finding(
        "Some images have a zero gradient, so attacks that follow gradients may have missed examples.", unreliable=True
    ),
    "still_breaking": Finding(
        "The ensemble's last and longest effort was still breaking images, so a longer one would break more.",
        unreliable=True,
    ),
    "unmoved": Finding(
        "No attack changed the model's output at all for some images, so nothing shows how near they are to breaking.",
        unreliable=True,
    ),
    "not_softened": Finding(
        "The model fails with every softened backward pass, so the ensemble ran without its strongest part.",
        unreliable=True,
    ),
    "inner_gradients": Finding(
        "The model computes gradients inside its forward pass. Such a defence needs an attack written for it.",
        unreliable=True,
    ),
    "broken_by_square": Finding(
        "Square, which uses no gradients, lowered the accuracy by over 0.2 points after the gradient attacks. "
        "The gradients mislead, and a stronger attack may lower it further.",
        unreliable=True,
    ),
    "not_attacked": Finding("No attack was run on this model at the budget of that figure.", unreliable=True),
    "without_ensemble": Finding(
        "These attacks can flatter a model. For a figure to quote, add the attack ensemble, which is the default.",
        unreliable=True,
    ),
    "one_answer": Finding("The model gives the same answer for every image.", unreliable=True),
    "near_chance": Finding(
        "The clean accuracy is near chance. Check the model's weights, its preprocessing and the order of its classes.",
        unreliable=True,
    ),
}
# These count images, and matter only if so many could move the figure by more than AutoAttack allows Square.
_COUNTING_IMAGES = ("masked", "zero_gradients", "broken_by_square", "still_breaking", "unmoved")
_TOLERATED_SHARE = 0.002


def explain(counts: Mapping[str, int], images: int) -> dict[str, Finding]:
    """The findings behind these counts, from attacks on so many images."""
    return {
        key: finding
        for key, finding in FINDINGS.items()
        if counts.get(key, 0) > (_TOLERATED_SHARE * images if key in _COUNTING_IMAGES else 0)
    }
