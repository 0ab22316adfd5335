"""The ensemble's last rounds: restarts and queries for those nearest to breaking, for as long as that pays."""

from collections.abc import Sequence

import torch
from torch import Tensor

from traso.attacks.efforts import Effort, Queries, Restarts, Steps
from traso.attacks.entrants import Entrants

# Of each round: the restarts of each kind, the queries, and how many targets of an image may have them.
_RESTARTS, _QUERIES, _TARGETS = (3, 6, 12, 24, 24, 24), (100, 300, 1000, 3000, 5000, 5000), (5, 3, 2, 2, 2, 2)
# The first wave has so many entrants, or this share of the survivors.
_FIRST_WAVE, _FIRST_SHARE = 4, 0.03
# Queries gain seldom, so the very nearest, and images that nothing has moved, get so many rounds whatever they gain.
_SURE_ROUNDS = 3


def close(entrants: Entrants, restarts: Sequence[Steps], reach: float, *, has_gradients: bool) -> int:
    """Returns how many images the last round broke. Most runs are over before it.

    `reach` is the largest gap that a restart might close. Queries are tried on the nearest whatever their gap,
    since they are what finds out gradients that mislead.
    """
    first = max(_FIRST_WAVE, int(_FIRST_SHARE * len(entrants.leaders)))
    hopeful = [torch.cat([entrants.within(reach, 2)[:first], entrants.stuck]) for _ in restarts]
    asking = entrants.within(1.0, 1)[:first] if has_gradients else entrants.within(1.0, _TARGETS[0])
    for number, (count, queries, each) in enumerate(zip(_RESTARTS, _QUERIES, _TARGETS, strict=True)):
        before = int(entrants.broken.sum())
        for kind, steps in enumerate(restarts):
            hopeful[kind] = _while_it_pays(entrants, Restarts(steps, count), hopeful[kind], each, number)
        if number < _SURE_ROUNDS:
            asking = torch.cat([asking, entrants.stuck, entrants.within(reach / 3**number, 2)[:first]])
        asking = _while_it_pays(entrants, Queries(queries), asking, each, number)
    return int(entrants.broken.sum()) - before


def _while_it_pays(entrants: Entrants, effort: Effort, wave: Tensor, each: int, number: int) -> Tensor:
    """Serve the wave, and after each that pays as many again, nearest first. Returns those worth a longer effort.

    A wave pays if it breaks an image. The first queries also do if they promise to, since then the gaps that
    gradients left mean little. After the first round, an entrant that has come no nearer gives up.
    """
    waiting = entrants.within(1.0, each)
    wave = waiting[torch.isin(waiting, wave)]
    served = hopeful = wave[:0]
    while len(wave):
        before = int(entrants.broken.sum())
        nearer = entrants.spend(effort, wave) > 0
        promising = wave[entrants.promising[wave] & (nearer | (number == 0))]
        served, hopeful = torch.cat([served, wave]), torch.cat([hopeful, promising])
        finds_out = number == 0 and isinstance(effort, Queries) and len(promising) > 0
        if int(entrants.broken.sum()) == before and not finds_out:
            break
        waiting = entrants.within(1.0, each)
        wave = waiting[~torch.isin(waiting, served)][: len(served)]
    return hopeful
