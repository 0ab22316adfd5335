"""Training runs that are judged by the ensemble. Each result is kept in a folder, so a table can be made in pieces."""

import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import save_file

from traso.attacks.methods import plan_attacks
from traso.callbacks import Progress, no_progress
from traso.data.dataset import Dataset
from traso.evaluation.run import evaluate
from traso.models.pairing import images_for
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.training.fresh import fresh_model
from traso.training.recipe import Recipe
from traso.training.rift import start_training
from traso.training.validation import training_images


@dataclass(frozen=True)
class Result:
    seconds: float  # of training, with searches and validation
    clean: float
    pgd: float
    robust: float
    reliable: bool
    strategies: list[str]


@dataclass(frozen=True)
class Run:
    name: str
    architecture: str
    recipe: Recipe
    seed: int
    training_images: int | None = None  # a sample
    test_images: int = 5000

    def result(self, dataset: Dataset, folder: Path, device: str, progress: Progress = no_progress) -> Result:
        path = folder / f"{self.name}-{self.recipe.epochs}-{device}-{self.seed}.json"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            result = self._train_and_judge(dataset, RuntimeOptions(device), progress, path.with_suffix(".safetensors"))
            path.write_text(json.dumps(asdict(result)))
        return Result(**json.loads(path.read_text()))

    @keeping_freed_memory()
    def _train_and_judge(self, dataset: Dataset, options: RuntimeOptions, progress: Progress, weights: Path) -> Result:
        started, budgets = time.perf_counter(), [self.recipe.budget]
        model, _ = fresh_model(self.architecture, dataset, None, self.seed)
        images, validation = training_images(model, dataset)
        images = images.sample(self.training_images, seed=0)
        training = start_training(
            model, images, validation, self.recipe, options=options, seed=self.seed, progress=progress
        )
        list(training)
        seconds = time.perf_counter() - started
        model.load_state_dict(training.checkpoints["sum"].weights)
        save_file(model.network.state_dict(), weights, {"mean": str(model.card.mean), "std": str(model.card.std)})
        test, attacks = images_for(model, dataset)[: self.test_images], plan_attacks(["pgd-20", "ensemble"], budgets)
        found = evaluate(Runtime(model, test, options), test, attacks, budgets, progress=progress).metrics()
        figures = (found[key] for key in ("clean_accuracy", "accuracy/pgd-20", "robust_accuracy", "reliable"))
        return Result(seconds, *figures, [str(search.found_for(budgets[0]).best) for search in training.searches])


def accuracies(results: Sequence[Result]) -> list[str]:
    """Clean, PGD-20 and robust accuracy in per cent, each as mean ± standard deviation over the seeds."""
    cells = []
    for kind in ("clean", "pgd", "robust"):
        values = [100 * getattr(result, kind) for result in results]
        cells.append(f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if values[1:] else ""))
    cells[-1] += "" if all(result.reliable for result in results) else " (unreliable)"
    return cells
