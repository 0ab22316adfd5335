"""Objects that a user names as `FILE.py:NAME`."""

import hashlib
import os
import sys
from dataclasses import dataclass, field
from importlib import invalidate_caches
from itertools import takewhile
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
        members = {key: value for key, value in vars(_run(self).module).items() if callable(value)}
        own = [key for key, value in members.items() if str(getattr(value, "__module__", "")).startswith("traso_user_")]
        return members[name if name in members else check_choice(name, own, f"name in {self.path.name}:")]

    def neighbours(self) -> dict[str, "SourceFile"]:
        """The files of its project that it has imported so far, by their paths from its folder."""
        files = _runs[self].imported().values() if self in _runs else ()
        return {Path(os.path.relpath(file.path, self.path.parent)).as_posix(): file for file in files}

    def neighbour_digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in sorted(self.neighbours().items())}


def names_file(spec: str) -> bool:
    return spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")


def read_reference(spec: str) -> tuple[SourceFile, str]:
    if spec.endswith(".py"):
        raise InputError(f"Say which function or class of the file to use, as {spec}:NAME.")
    path, _, name = spec.rpartition(":")
    return SourceFile.read(Path(path)), name


@dataclass
class _Run:
    module: ModuleType
    roots: tuple[Path, Path]  # its folder, and the one above its package
    before: set[str]  # the modules that were there already
    found: dict[str, SourceFile] = field(default_factory=dict)

    def imported(self) -> dict[str, SourceFile]:
        for name in (
            (sys.modules.keys() - self.before - self.found.keys()) if self is next(reversed(_runs.values())) else ()
        ):
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            places = [root.joinpath(*name.split(".")) for root in self.roots]
            expected = [str(place) + ending for place in places for ending in (".py", f"{os.sep}__init__.py")]
            if file in expected and name.partition(".")[0] != "traso":
                self.found[name] = SourceFile(Path(file), Path(file).read_bytes())
        return self.found

    def make_way(self) -> None:
        """Another project may have a `layers.py` or a `models/` of its own."""
        for name in self.imported():
            for package in (name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)):
                if package not in self.before:
                    sys.modules.pop(package, None)


_runs: dict[SourceFile, _Run] = {}


def _run(source: SourceFile) -> _Run:
    if source in _runs:
        return _runs[source]
    folder = source.path.parent
    top = [folder, *takewhile(lambda above: (above / "__init__.py").is_file(), source.path.parents)][-1]
    module = ModuleType(f"traso_user_{source.digest[:16]}")
    module.__file__, module.__package__ = str(source.path), ".".join(folder.relative_to(top.parent).parts)
    sys.modules[module.__name__] = module
    for last in list(_runs.values())[-1:]:
        last.make_way()
    # After the libraries, so that the file's neighbours hide none, and before the folders of earlier files.
    earlier = [str(run.roots[0]) for run in _runs.values()]
    place = next((n for n, entry in enumerate(sys.path) if entry in earlier and n), len(sys.path))
    sys.path[place:place] = [str(folder), str(top.parent)]
    invalidate_caches()
    run = _Run(module, (folder, top.parent), set(sys.modules))
    try:
        with blame_input(f"{source.path} failed when imported"):
            exec(compile(source.code, source.path, "exec"), vars(module))
    except SystemExit:
        raise InputError(
            f'{source.path} exits when imported. Put what it does as a script under `if __name__ == "__main__":`.'
        ) from None
    finally:
        # The folder above may be anyone's, such as /tmp.
        del sys.path[sys.path.index(str(top.parent), place)]
    return _runs.setdefault(source, run)
