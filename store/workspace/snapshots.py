"""The state of a training run after its last finished epoch."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from traso.errors import blame_input


class Snapshot:
    def __init__(self, path: Path, draft: Path) -> None:
        self._path, self._draft = path, draft
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def load(self) -> dict[str, Any]:
        """Read the state, which is empty if no epoch has finished."""
        if not self._path.exists():
            return {}
        with blame_input(f"Cannot resume from {self._path}", "Delete that file to start again."):
            return torch.load(self._path, map_location="cpu", weights_only=True)

    def save(self, state: dict[str, Any]) -> None:
        """Write the state. That can take as long as an epoch, so a GPU trains on while a copy is written."""
        self.wait()
        if all(leaf.is_cpu for leaf in tree_leaves(state) if torch.is_tensor(leaf)):
            self._write(state)
        else:
            self._writing = self._writer.submit(self._write, tree_map_only(Tensor, Tensor.cpu, state))

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, state: dict[str, Any]) -> None:
        with self._draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        self._path.parent.mkdir(exist_ok=True)
        self._draft.replace(self._path)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
