"""The searches of a run: when they come, how large they are, and the strategy that they leave."""

import logging
import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from traso.callbacks import Progress
from traso.data.images import Images
from traso.runtime import Runtime
from traso.search.efficiency import DESCENT, TARGET_STEPS, Efficiency, margin_for
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.rules import Rules, SearchSize
from traso.search.strategy import Search, Strategy
from traso.seeds import derive_seed
from traso.training.pace import Pace
from traso.training.recipe import Recipe

log = logging.getLogger(__name__)
# The paper searches every 30 of 200 epochs.
_PAPERS_INTERVAL = 0.15
_SHARE_OF_WORK, _ENOUGH_SEARCHES, _MOST_SEARCHES = 0.05, 6, 12
# A timed run that is too short to spare this share for the smallest search has none.
_MOST_OF_A_TIME = 0.2
_SIZES = [SearchSize(*size) for size in ((16, 6, 256), (12, 4, 128), (8, 3, 64), (8, 2, 48), (6, 2, 32), (5, 2, 16))]
# At the start of a timed run and at its end, when more steps are worth less than truer ones. In a run of so many
# epochs, time that is saved buys no more steps, and they are halved.
_COST_WEIGHTS = (0.6, 0.2)
# The passes of a usual candidate for each image, and the images that are worth as much as a pass's fixed cost.
_CANDIDATE_PASSES, _OVERHEAD = 4, 8
# As multiples of the budget. The search goes on from these, since they serve well in one setting or another.
_USUAL = (Strategy(1.1, 0.85, 2), Strategy(1.1, 1.1, 1, noise_size=2), Strategy(1.1, 0.5, 4))


def search_passes(size: SearchSize) -> float:
    """About what a search by `Efficiency` costs, in gradient passes of one image."""
    return (size.candidates * _CANDIDATE_PASSES + TARGET_STEPS + 2 * DESCENT) * (size.probe_size + _OVERHEAD)


def plan_searches(passes: float) -> tuple[int, SearchSize]:
    """How many searches a run of so many passes can afford, and of what size: the largest that leaves it enough."""
    allowance = _SHARE_OF_WORK * passes
    size = next((size for size in _SIZES if search_passes(size) * _ENOUGH_SEARCHES <= allowance), _SIZES[-1])
    return min(max(round(allowance / search_passes(size)), 1), _MOST_SEARCHES), size


class Searcher:
    """Holds the `strategy` to train on, at its full size, and changes it by searches and after a collapse."""

    def __init__(self, runtime: Runtime, images: Images, recipe: Recipe, seed: int, progress: Progress) -> None:
        self._runtime, self._images, self._recipe, self._seed, self._progress = runtime, images, recipe, seed, progress
        self._is_adaptive = recipe.attack_schedule == "adaptive"
        # A loss with an attack of its own has no use for noise, without which one step is too few.
        self._rules = recipe.rules if recipe.loss.takes_noise else replace(recipe.rules, noise_size=None)
        self.fewest_steps = max(self._rules.steps[0], 1 if self._rules.noise_size else 2)
        usual = (_USUAL[0] if self._is_adaptive else recipe.loss.strategy).times(recipe.budget.eps)
        self.strategy = recipe.strategy or replace(usual, eps=min(usual.eps, recipe.budget.max_eps))
        if self.strategy.noise_size and not recipe.loss.takes_noise:
            self.strategy = replace(self.strategy, steps=max(2, self.strategy.steps), noise_size=0.0)
        if not recipe.loss.uses_pgd:
            self.strategy = Strategy(self.strategy.eps, self.strategy.eps, 1)
        self.searches: list[Search] = []
        self.last_done = -1.0  # of the run, at the last search

    def is_due(self, pace: Pace, epoch: float) -> bool:
        recipe = self._recipe
        if not self._is_adaptive or (self.searches and self.searches[-1].epoch == epoch):
            return False
        if recipe.strategy and epoch < 1:
            return False
        if recipe.search_every or not self._rules.by_efficiency:
            every = recipe.search_every or max(1, round(_PAPERS_INTERVAL * recipe.epochs))
            return epoch % every == 0
        (count, size), start = self._plan(pace), recipe.clean_phase
        if len(self.searches) >= _MOST_SEARCHES:
            return False
        if recipe.time and search_passes(size) > _MOST_OF_A_TIME * self._passes(pace):
            return False
        # Each comes in the middle of its own stretch of the run, and a run of one step has one too.
        place, last = (math.floor((done - start) / (1 - start) * count - 0.5) for done in (pace.done, self.last_done))
        return place > max(last, -1) or (not self.searches and pace.step + 1 == pace.steps and not recipe.time)

    def search(self, model: nn.Module, pace: Pace, epoch: float, share: float, clean_accuracy: float) -> None:
        """Search for the live `model`, whose attack is at this `share` of its full size."""
        recipe, budget, size = self._recipe, self._recipe.budget, SearchSize()
        margin = margin_for(clean_accuracy)
        rules = self._rules_at(pace, margin)
        size = self._plan(pace)[1] if rules.by_efficiency else size
        size = replace(size, **{key: getattr(recipe, key) for key in vars(size) if getattr(recipe, key) is not None})
        seed = derive_seed(self._seed, "probe", len(self.searches)) if rules.by_efficiency else self._seed
        how = (self._runtime, model, self._images.sample(size.probe_size, seed), budget, recipe.rate(pace.done), rules)
        if rules.by_efficiency:
            first, last = _COST_WEIGHTS if recipe.time else (weight / 2 for weight in _COST_WEIGHTS)
            fitness = Efficiency(*how, seed, share, first + (last - first) * pace.done, margin)
            known = dict.fromkeys([self.strategy, *(usual.times(budget.eps * margin / usual.eps) for usual in _USUAL)])
            search = optimize_strategy(fitness, size, [*known], epoch, self._progress)
            pace.passes += search_passes(size)
        else:
            search = optimize_strategy(Fitness(*how, seed), size, (), epoch, self._progress)
        log.info("Strategy after %.3g epochs: %s.", epoch, search.found_for(budget).best)
        self.searches.append(search)
        self.strategy, self.last_done = search.best, pace.done
        if rules.by_efficiency and search.best.steps > 2:
            # A model that is kept sound by a long attack makes one step look safer than it is.
            self.fewest_steps = max(self.fewest_steps, 2)

    @property
    def has_settled(self) -> bool:
        """Whether the best fitness has stopped moving, which is the paper's rule for stopping early."""
        last = [search.best_fitness for search in self.searches[-2:]]
        return len(last) == 2 and abs(last[1] - last[0]) < self._recipe.tolerance

    def strengthen(self) -> None:
        """Double the steps, up to those of the standard attack, for good."""
        own, most = self.strategy, Strategy.standard(self._recipe.budget).steps
        if own.steps < most:
            self.strategy = replace(own, step_size=0).told(steps=min(2 * own.steps, most))
        self.fewest_steps = self.strategy.steps

    def state_dict(self) -> dict[str, Any]:
        searches = [
            asdict(search) | {"population": search.population.tolist(), "fitness": search.fitness.tolist()}
            for search in self.searches
        ]
        plain = {"fewest_steps": self.fewest_steps, "last_done": self.last_done}
        return plain | {"searches": searches, "strategy": asdict(self.strategy)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fewest_steps, self.last_done = state["fewest_steps"], state["last_done"]
        self.strategy, self.searches = Strategy(**state["strategy"]), []
        for saved in state["searches"]:
            arrays = {key: np.array(saved[key]) for key in ("population", "fitness")}
            self.searches.append(Search(**saved | arrays | {"best": Strategy(**saved["best"])}))

    def _rules_at(self, pace: Pace, margin: float) -> Rules:
        """The ranges of the genes, at this point of the run."""
        rules, most = self._rules, self._rules.steps[1]
        if rules.by_efficiency:
            rules = replace(rules, eps=(rules.eps[0], max(rules.eps[1], margin)))
            # A small probe overrates a long attack, most of all on a model that is not robust yet.
            most = min(most, _USUAL[0].steps if pace.done < self._recipe.warm_up else 2 * self.strategy.steps)
        return replace(rules, steps=(self.fewest_steps, max(self.fewest_steps + 1, most)))

    def _plan(self, pace: Pace) -> tuple[int, SearchSize]:
        return plan_searches(self._passes(pace))

    def _passes(self, pace: Pace) -> float:
        """About the work of the whole run."""
        return pace.steps * self._recipe.batch_size * (_USUAL[0].steps + DESCENT)
