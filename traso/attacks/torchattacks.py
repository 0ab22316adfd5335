"""The attacks of the torchattacks library, as `torchattacks:NAME`."""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from traso.attacks.autoattack import NORM_NAMES, LibraryModel, library_run
from traso.attacks.method import AttackMethod
from traso.attacks.task import Task
from traso.errors import InputError, blame_input, look_up
from traso.threats import L2, Linf

# These take a fixed number of steps and judge nothing themselves, so bfloat16 can serve them.
_ONLY_SEARCH = {"BIM", "DIFGSM", "EOTPGD", "FFGSM", "FGSM", "MIFGSM", "NIFGSM", "PGD", "PGDL2", "RFGSM", "SINIFGSM"}
_ONLY_SEARCH |= {"TIFGSM", "UPGD", "VMIFGSM", "VNIFGSM"}
_WITHOUT_GRADIENTS = {"GN", "OnePixel", "Pixle", "Square", "VANILA"}
_SET_BY_TRASO = ("model", "eps", "norm", "n_classes", "seed", "verbose")


def torchattacks_method(name: str) -> AttackMethod:
    if name.lower() == "autoattack":
        raise InputError("torchattacks' AutoAttack runs a tenth of the real one's iterations. Use 'autoattack'.")
    if find_spec("torchattacks") is None:
        raise InputError(
            f"torchattacks:{name} needs an extra: pip install torchattacks==3.3.0. That overwrites RobustBench and "
            "AutoAttack, so if you have them, use another environment or install them again afterwards."
        )
    import torchattacks

    classes: dict[str, Any] = {
        key.lower(): value
        for key, value in vars(torchattacks).items()
        if inspect.isclass(value) and key not in ("AutoAttack", "MultiAttack", "LGV")
    }
    attack_class = look_up(name.lower(), classes, "torchattacks attack")
    name = attack_class.__name__
    defaults = {key: value.default for key, value in inspect.signature(attack_class).parameters.items()}

    # The library's step suits its own default budget, so unless it is given it keeps that ratio.
    scaled = {"alpha": None} if "alpha" in defaults and "eps" in defaults else {}

    def run(task: Task, **settings: Any) -> Tensor:
        twin = task.runtime.module(exact=name not in _ONLY_SEARCH)
        with library_run(task) as seed, blame_input(f"torchattacks:{name} failed"), torch.enable_grad():
            ours = {"eps": task.budget.eps, "norm": NORM_NAMES[type(task.budget)], "seed": seed}
            ours["n_classes"] = min(task.runtime.classes, 10) if name == "APGDT" else task.runtime.classes
            if scaled:
                ours["alpha"] = defaults["alpha"] / defaults["eps"] * task.budget.eps
            chosen = {key: value for key, value in ours.items() if key in defaults} | settings
            attack = attack_class(LibraryModel(task, twin), **chosen)
            batches = [task[rows] for rows in task.runtime.batches(len(task))]
            return torch.cat([attack(batch.images, batch.labels).detach() for batch in batches])

    return AttackMethod(
        run,
        bounded="eps" in defaults,
        needs_gradients=name not in _WITHOUT_GRADIENTS,
        threats=tuple(NORM_NAMES) if "norm" in defaults else (L2,) if name.endswith("L2") else (Linf,),
        settings={key: value for key, value in defaults.items() if key not in _SET_BY_TRASO} | scaled,
    )
