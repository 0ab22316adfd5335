"""The table of threat models, and how they are asked for by name."""

from collections.abc import Sequence
from dataclasses import replace

from traso.errors import InputError, look_up
from traso.sizes import parse_number
from traso.threats.balls import L2, Linf
from traso.threats.others import Anything
from traso.threats.patch import Patch
from traso.threats.sparse import L0, L1
from traso.threats.spatial import Spatial
from traso.threats.threat import Threat

THREATS: dict[str, type[Threat]] = {kind.norm: kind for kind in (Linf, L2, L1, L0, Patch, Spatial, Anything)}
STANDARD = Linf(Linf.standard_eps)


def parse_threat(name: str) -> type[Threat]:
    spellings = {spelling: kind for kind in THREATS.values() for spelling in (kind.norm, *kind.aliases)}
    return look_up(str(name).lower(), spellings, "norm")


def read_threat(text: str) -> Threat:
    """Read a name with its sizes, such as linf:8/255 or spatial:30,3."""
    name, _, sizes = text.partition(":")
    return parse_threat(name.strip()).of([parse_number(size) for size in sizes.split(",") if size.strip()])


def check_supported(name: str, budgets: Sequence[Threat], supported: tuple[type[Threat], ...]) -> None:
    """Refuse an attack or a loss under a threat that it was not made for."""
    if not all(isinstance(budget, supported) for budget in budgets):
        norms = " or ".join(norm for norm, kind in THREATS.items() if issubclass(kind, supported))
        raise InputError(f"{name} needs `norm` {norms}.")


def in_order(threat: Threat) -> tuple[int, float]:
    """A key that sorts threats as the table does, and then by size."""
    return [*THREATS, threat.norm].index(threat.norm), threat.eps


def choose_budgets(
    sizes: Sequence[float], norm: str | None, known: Sequence[Threat] = (), *, quantize: bool = False
) -> list[Threat]:
    """The budgets asked for, smallest first. What was left unsaid comes from `known`, else is standard."""
    if norm:
        kind = parse_threat(norm)
        known = [own for budget in known for own in budget.members]
        known = [budget for budget in known if type(budget) is kind] or [kind(kind.standard_eps)]
    known = known or [STANDARD]
    if len(known[0].members) > 1:
        if sizes:
            raise InputError(f"The model is for {known[0]}, so say which `norm` the `eps` is in.")
        return ordered_budgets(known[0].members, quantize=quantize)
    if other := next((own for own in known if not replace(own, eps=known[0].eps).covers(known[0])), None):
        raise InputError(f"The inputs are for two threats, {known[0]} and {other}. Say which to take, with `norm`.")
    sizes = sizes or [budget.eps for budget in known]
    return ordered_budgets([replace(known[0], eps=eps, quantize=quantize) for eps in sizes])


def ordered_budgets(threats: Sequence[Threat], *, quantize: bool = False) -> list[Threat]:
    """Threats of any kinds, each once, and within a kind the smallest first."""
    budgets = sorted({replace(own, quantize=quantize or own.quantize) for own in threats}, key=in_order)
    if not all(own.bounded for own in budgets):
        raise InputError("A budget must be finite. For the smallest perturbations, use `curve`.")
    # A rotation's distance depends on the grid that it is sought on.
    if sum(isinstance(own, Spatial) for own in budgets) > 1:
        raise InputError("One run takes one spatial threat. Run it once for each.")
    return budgets
