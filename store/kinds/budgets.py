"""A budget in strict JSON, which has no infinity."""

import math
from dataclasses import fields
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from traso.errors import check_choice
from traso.models.outputs import Access
from traso.store.hdf5.schema import NonEmpty, Schema
from traso.threats import THREATS, Threat, Union
from traso.threats.attacker import MAX_QUERIES, QUERIES, WHITE_BOX, Attacker


class StoredBudget(Schema):
    norm: Annotated[str, AfterValidator(lambda name: check_choice(name, THREATS, "norm"))]
    eps: Annotated[float, Field(ge=0, le=1e30)] | None
    quantize: bool
    access: Access = "gradients"
    queries: Annotated[int, Field(ge=1, le=MAX_QUERIES)] = QUERIES


class StoredUnion(Schema):
    threats: Annotated[list[StoredBudget], NonEmpty]


def encode_budget(budget: Threat) -> dict[str, Any]:
    if isinstance(budget, Union):
        return {"threats": list(map(encode_budget, budget.members))}
    saved = {"norm": budget.norm, **vars(budget), "eps": budget.eps if budget.bounded else None}
    del saved["attacker"]
    return saved | (vars(budget.attacker) if budget.attacker.only_asks else {})


def decode_budget(saved: dict[str, Any]) -> Threat:
    if "threats" in saved:
        return Union.of_largest(list(map(decode_budget, saved["threats"])))
    kind, saved = THREATS[saved["norm"]], saved | {"eps": math.inf if saved["eps"] is None else saved["eps"]}
    only_asks = saved.get("access", "gradients") != "gradients"
    saved["attacker"] = Attacker(saved["access"], saved.get("queries", QUERIES)) if only_asks else WHITE_BOX
    return kind(**{field.name: saved[field.name] for field in fields(kind) if field.name in saved})
