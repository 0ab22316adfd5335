"""Parts of a run whose state is their public attributes."""

from typing import Any


class Resumable:
    """Its public attributes are tensors and plain values, and all that it needs in order to go on."""

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
