"""Objects that a user names as `FILE.py:NAME`."""

import hashlib
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from traso.errors import InputError, blame_input, check_choice


@dataclass(frozen=True)
class SourceFile:
    path: Path
    code: bytes

    @classmethod
    def read(cls, path: Path) -> "SourceFile":
        with blame_input(f"Cannot read {path}"):
            return cls(path.expanduser().resolve(), path.expanduser().read_bytes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    def load(self, name: str) -> Any:
        members = {key: value for key, value in vars(_run(self)).items() if callable(value)}
        own = [key for key, value in members.items() if getattr(value, "__module__", "").startswith("traso_user_")]
        return members[name if name in members else check_choice(name, own, f"name in {self.path.name}:")]


def names_file(spec: str) -> bool:
    return spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")


def read_reference(spec: str) -> tuple[SourceFile, str]:
    if spec.endswith(".py"):
        raise InputError(f"Say which function or class of the file to use, as {spec}:NAME.")
    path, _, name = spec.rpartition(":")
    return SourceFile.read(Path(path)), name


@cache
def _run(source: SourceFile) -> ModuleType:
    module = ModuleType(f"traso_user_{source.digest[:16]}")
    module.__file__ = str(source.path)
    sys.modules[module.__name__] = module
    # Last on the path, so that the file's neighbours are found but hide no library.
    if str(source.path.parent) not in sys.path:
        sys.path.append(str(source.path.parent))
    with blame_input(f"{source.path} failed when imported"):
        exec(compile(source.code, source.path, "exec"), vars(module))
    return module
