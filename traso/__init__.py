"""Harden an image classifier, attack it, measure its robustness, and detect the attacks that remain."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from traso.errors import InputError

if TYPE_CHECKING:
    from traso.api import attack, classifier, evaluate, optimize_strategy, train
    from traso.attacks.task import Task
    from traso.detect.api import calibrate, evaluate_guard, sweep
    from traso.detect.calibration.fitting import Fitting
    from traso.detect.detectors.scorer import Scorer
    from traso.detect.detectors.view import View
    from traso.detect.guard import Guard
    from traso.runtime import RuntimeOptions
    from traso.steps.train import NotHardenedError
    from traso.store.api import load_evaluation, load_guard, load_model
    from traso.threats import L0, L1, L2, Ball, Linf, Patch, Spatial, Threat
    from traso.training.losses import Batch

# In a clone without symbolic links, as on Windows, the links to cli, detect and store are text files.
if Path(__file__).with_name("cli").is_file():
    __path__.append(str(Path(__file__).parents[1]))

__version__ = "0.4.0"
# Each is imported on first use, so that `traso --help` does not wait for torch.
_EXPORTS = {
    "api": ("attack", "classifier", "evaluate", "optimize_strategy", "train"),
    "attacks.task": ("Task",),
    "detect.api": ("calibrate", "evaluate_guard", "sweep"),
    "detect.detectors.scorer": ("Fitting", "Scorer", "View"),
    "detect.guard": ("Guard",),
    "runtime": ("RuntimeOptions",),
    "steps.train": ("NotHardenedError",),
    "store.api": ("load_evaluation", "load_guard", "load_model"),
    "threats": ("L0", "L1", "L2", "Ball", "Linf", "Patch", "Spatial", "Threat"),
    "training.losses": ("Batch",),
}
__all__ = [
    "L0",
    "L1",
    "L2",
    "Ball",
    "Batch",
    "Fitting",
    "Guard",
    "InputError",
    "Linf",
    "NotHardenedError",
    "Patch",
    "RuntimeOptions",
    "Scorer",
    "Spatial",
    "Task",
    "Threat",
    "View",
    "attack",
    "calibrate",
    "classifier",
    "evaluate",
    "evaluate_guard",
    "load_evaluation",
    "load_guard",
    "load_model",
    "optimize_strategy",
    "sweep",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(import_module(f"traso.{module}"), name)
    raise AttributeError(f"module 'traso' has no attribute {name!r}")
