"""The state of a training run after its last finished epoch."""

import os
from pathlib import Path
from typing import Any

import torch

from traso.errors import blame_input


class Snapshot:
    def __init__(self, path: Path, draft: Path) -> None:
        self._path, self._draft = path, draft

    def load(self) -> dict[str, Any]:
        """Empty if no epoch has finished."""
        if not self._path.exists():
            return {}
        with blame_input(f"Cannot resume from {self._path}", "Delete that file to start again."):
            return torch.load(self._path, map_location="cpu", weights_only=True)

    def save(self, state: dict[str, Any]) -> None:
        with self._draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        self._path.parent.mkdir(exist_ok=True)
        self._draft.replace(self._path)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
