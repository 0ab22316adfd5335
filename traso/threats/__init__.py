"""Threat models: what an attacker may do to an image."""

from traso.threats.balls import L2, Ball, Linf
from traso.threats.table import STANDARD, THREATS, check_supported, choose_budgets, in_order
from traso.threats.threat import SLACK, Threat, per_image, round_to_bytes

__all__ = [
    "L2",
    "SLACK",
    "STANDARD",
    "THREATS",
    "Ball",
    "Linf",
    "Threat",
    "check_supported",
    "choose_budgets",
    "in_order",
    "per_image",
    "round_to_bytes",
]
