"""The protocol that every detection method follows, a user's own too."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.view import View
from traso.errors import InputError


class Scorer(Protocol):
    """A detection method. It keeps what it learns in attributes: tensors, plain values, or dicts of them.

    Three are optional. `layers` names the layers whose outputs the view must hold. With `two_sided`, low scores are as
    suspect as high ones. With `variation`, its thresholds also keep their bound under each harmless change.
    """

    def fit(self, fitting: Fitting) -> None: ...

    def score(self, view: View) -> Tensor:
        """One value an image, higher for a more suspect one. It must not depend on the others in the batch."""


def is_two_sided(scorer: Scorer) -> bool:
    return bool(getattr(scorer, "two_sided", False))


def allows_variation(scorer: Scorer) -> bool:
    return getattr(scorer, "variation", False) is True


def split_state(state: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A scorer's attributes as plain values, and as arrays by their paths."""
    plain, arrays = dict[str, Any](), dict[str, Tensor]()
    for key, value in state.items():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise InputError(f"A detector's state needs names without '/' for keys, and has {key!r}.")
        if key.startswith("_") and not prefix:
            continue
        if isinstance(value, Mapping):
            plain[key], inner = split_state(value, f"{prefix}{key}/")
            arrays |= inner
        elif isinstance(value, Tensor | np.ndarray | np.generic):
            arrays[prefix + key] = torch.as_tensor(value).detach().cpu().contiguous()
        else:
            try:
                plain[key] = json.loads(json.dumps(value, allow_nan=False))
            except TypeError, ValueError:
                raise InputError(
                    f"The detector's {prefix}{key} is a {type(value).__name__}, which cannot be stored. "
                    "Keep tensors, finite numbers, texts, and dicts of them."
                ) from None
    return plain, arrays


def restore(scorer: Scorer, plain: Mapping[str, Any], arrays: Mapping[str, Tensor]) -> Scorer:
    state = json.loads(json.dumps(plain))
    for path, array in arrays.items():
        *parents, key = path.split("/")
        holder = state
        for parent in parents:
            holder = holder[parent]
        holder[key] = array
    vars(scorer).update(state)
    return scorer
