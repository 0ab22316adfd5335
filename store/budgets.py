"""A budget in strict JSON, which has no infinity."""

import math
from typing import Any

from traso.budget import Budget


def encode_budget(budget: Budget) -> dict[str, Any]:
    return {"norm": budget.norm, "eps": budget.eps if budget.bounded else None, "quantize": budget.quantize}


def decode_budget(saved: dict[str, Any]) -> Budget:
    return Budget(math.inf if saved["eps"] is None else saved["eps"], saved["norm"], saved["quantize"])
