"""The ensemble's last rounds: restarts and queries for those nearest to breaking, for as long as that pays."""

from collections.abc import Sequence

import torch
from torch import Tensor

from traso.attacks.efforts import Effort, Queries, Restarts, Steps
from traso.attacks.entrants import Entrants

# Of each round: the restarts of each kind, the queries, and how many targets of an image may have them.
_ROUNDS = ((3, 100, 5), (6, 300, 3), (12, 1000, 2), (24, 3000, 2), (24, 5000, 2), (24, 5000, 2))
# The last is repeated while it breaks images, so many times at most.
_REPEATS = 2
# The first wave has so many entrants, or this share of the survivors.
_FIRST_WAVE, _FIRST_SHARE = 4, 0.03
# Its gaps are at most this, and so many times the roughness.
_FIRST_REACH, _ROUGHNESSES = 0.02, 3.0
# Queries gain seldom, so the very nearest, and images that nothing has moved, get so many rounds whatever they gain.
_SURE_ROUNDS = 3


def close(entrants: Entrants, restarts: Sequence[Steps], roughness: float, *, has_gradients: bool) -> int:
    """Run the closing rounds, and return how many images the last one broke. Most runs are over before it.

    `roughness` is the largest gain of a restart so far. Queries are tried on the nearest whatever their gap,
    since they are what finds out gradients that mislead.
    """
    first = max(_FIRST_WAVE, int(_FIRST_SHARE * len(entrants.leaders)))
    reach = _FIRST_REACH + _ROUGHNESSES * roughness
    nearest = torch.cat([entrants.within(reach, 2)[:first], entrants.stuck])
    # An attack from outside finds what a rough model hides, so it begins with more.
    wider = torch.cat([nearest, entrants.within(roughness / 2, 1)])
    hopeful = [wider if steps.start == "outside" else nearest for steps in restarts]
    asking = entrants.within(1.0, 1)[:first] if has_gradients else entrants.within(1.0)
    for number, (count, queries, each) in enumerate([*_ROUNDS, *_ROUNDS[-1:] * _REPEATS]):
        before = int(entrants.broken.sum())
        for kind, steps in enumerate(restarts):
            hopeful[kind] = _while_it_pays(entrants, Restarts(steps, count), hopeful[kind], each, number)
        if number < _SURE_ROUNDS:
            asking = torch.cat([asking, entrants.stuck, entrants.within(reach / 3**number, 2)[:first]])
        asking = _while_it_pays(entrants, Queries(queries), asking, each, number)
        broken = int(entrants.broken.sum()) - before
        if not broken and number + 1 >= len(_ROUNDS):
            break
    return broken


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
        wave = entrants.next_wave(served, 1.0, each)
    return hopeful
