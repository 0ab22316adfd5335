"""Threat models: what an attacker may do to an image."""

from traso.threats.balls import L2, Ball, Linf
from traso.threats.others import Anything, Union
from traso.threats.patch import Patch
from traso.threats.sparse import L0, L1
from traso.threats.spatial import Spatial
from traso.threats.table import (
    STANDARD,
    THREATS,
    check_supported,
    choose_budgets,
    in_order,
    ordered_budgets,
    read_threat,
)
from traso.threats.threat import SLACK, Threat, per_image, round_to_bytes

__all__ = [
    "L0",
    "L1",
    "L2",
    "SLACK",
    "STANDARD",
    "THREATS",
    "Anything",
    "Ball",
    "Linf",
    "Patch",
    "Spatial",
    "Threat",
    "Union",
    "check_supported",
    "choose_budgets",
    "in_order",
    "ordered_budgets",
    "per_image",
    "read_threat",
    "round_to_bytes",
]
