"""Training runs that are judged by the ensemble. Each result is kept in a folder, so a table can be made in pieces."""

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from traso.attacks.methods import plan_attacks
from traso.data.sources import read_dataset
from traso.evaluation.run import evaluate
from traso.models.building import assemble, describe
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.runtime.devices import choose_device
from traso.steps.context import Context, held_out_images
from traso.steps.request import Budgets
from traso.steps.train import NotHardenedError, train
from traso.threats import STANDARD, Threat
from traso.training.fresh import default_architecture, fresh_model
from traso.training.pace import stopwatch

_dataset = cache(read_dataset)


@dataclass(frozen=True)
class Result:
    seconds: float  # of the whole step: set-up, searches, validation and the closing ensemble
    epochs: int
    clean: float
    robust: float
    reliable: bool
    strategies: list[str]


@dataclass(frozen=True)
class Run:
    data: str
    architecture: str | None = None  # None: the default
    budget: Threat = STANDARD
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the recipe
    method: str = "traso"
    preset: str | None = None
    seed: int = 0
    pretrained_at: int | None = None  # fine-tune the published weights, at so many pixels
    training_images: int | None = None  # a sample
    test_images: int = 5000
    device: str = "cpu"

    def result(self, folder: Path) -> Result:
        self.ensure(folder, patience=-1)
        return Result(**json.loads(self._path(folder).read_text()))

    def ensure(self, folder: Path, patience: float = 0) -> None:
        """Make the run, unless it is done or another process is at it."""
        folder.mkdir(parents=True, exist_ok=True)
        path = self._path(folder)
        try:
            with FileLock(path.with_suffix(".lock"), timeout=patience):
                if not path.exists():
                    path.write_text(json.dumps(asdict(self.train_and_judge())))
        except Timeout:
            return

    def _path(self, folder: Path) -> Path:
        return folder / f"{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}.json"

    @keeping_freed_memory()
    def train_and_judge(self) -> Result:
        dataset, options, budget = _dataset(self.data), RuntimeOptions(self.device), self.budget
        clock, spec = stopwatch(), self.architecture or default_architecture(dataset, choose_device(self.device))
        if side := self.pretrained_at:
            model = assemble(describe(spec)[0].told(input_size=(3, side, side)), None, None)
        else:
            model, _ = fresh_model(spec, dataset, None, self.seed)
        context = Context(self.seed, options, limit=self.training_images)
        try:
            trained = train(
                model, dataset, Budgets([budget.eps], budget.norm), self.settings, context, clock,
                method=self.method, preset=self.preset, fine_tune=bool(side),
            )  # fmt: skip
        except NotHardenedError as error:
            trained = error.trained
        seconds, test = clock(), held_out_images(trained.model, dataset)[: self.test_images]
        attacks = plan_attacks(["ensemble"], [budget])
        found = evaluate(Runtime(trained.model, test, options), test, attacks, [budget]).metrics()
        figures = (found[key] for key in ("clean_accuracy", "robust_accuracy", "reliable"))
        return Result(seconds, len(trained.history), *figures, [str(search.best) for search in trained.searches])


def results_of[K](runs: Mapping[K, Sequence[Run]], folder: Path) -> dict[K, list[Result]]:
    """Make the runs. Several processes that are given the same folder share them out."""
    for run in sorted((run for own in runs.values() for run in own), key=lambda run: run.seed):
        run.ensure(folder)
    return {key: [run.result(folder) for run in own] for key, own in runs.items()}


def mean_percent(results: Sequence[Result], kind: str) -> float:
    return 100 * statistics.mean(getattr(result, kind) for result in results)


def accuracies(results: Sequence[Result]) -> list[str]:
    """Clean and robust accuracy in per cent, each as mean ± standard deviation over the seeds."""
    cells = []
    for kind in ("clean", "robust"):
        values = [100 * getattr(result, kind) for result in results]
        cells.append(f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else ""))
    cells[-1] += "" if all(result.reliable for result in results) else " (unreliable)"
    return cells
