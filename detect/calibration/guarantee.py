"""How many of n calibration scores the tails may take, for a false-positive rate that holds with 95% confidence.

With thresholds at the order statistics that leave m scores in the tails, the true rate on new images from the
same source follows Beta(m, n + 1 − m).
"""

from bisect import bisect_left, bisect_right

from scipy.special import betaincinv

from traso.errors import InputError

CONFIDENCE = 0.95
LEAST_FPR = 1e-6


def fpr_bound(tail_count: int, n: int) -> float:
    return float(betaincinv(tail_count, n + 1 - tail_count, CONFIDENCE))


def tail_count(n: int, fpr: float) -> int:
    """The largest m whose bound is within `fpr`; zero if there is none."""
    if not LEAST_FPR <= fpr < 1:
        raise InputError(f"The false-positive rate is a fraction between 0 and 1, such as 0.05; got {fpr:g}.")
    return bisect_right(range(1, n + 1), fpr, key=lambda m: fpr_bound(m, n))


def images_needed(tails: int, fpr: float) -> int:
    """The fewest calibration images that allow so many scores in the tails."""
    counts = range(tails, int((2 * tails + 6) / fpr) + 10)
    return tails + bisect_left(counts, True, key=lambda n: fpr_bound(tails, n) <= fpr)
