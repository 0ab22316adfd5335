"""Objects that a user names as `FILE.py:NAME`."""

import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import invalidate_caches
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from traso.errors import InputError, blame_input, check_choice

_CODE_AND_SETTINGS = (".py", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    code: bytes
    is_copy: bool = False  # laid out by traso with its neighbours alone, which then come before any namesakes

    @classmethod
    def read(cls, path: Path) -> SourceFile:
        with blame_input(f"Cannot read {path}"):
            return cls(path.expanduser().resolve(), path.expanduser().read_bytes())

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()

    def load(self, name: str) -> Any:
        members = {key: value for key, value in vars(_run(self).module).items() if callable(value)}
        own = [key for key, value in members.items() if str(getattr(value, "__module__", "")).startswith("traso_user_")]
        return members[name if name in members else check_choice(name, own, f"name in {self.path.name}:")]

    def neighbours(self) -> dict[str, SourceFile]:
        """The files of its project that it has imported so far, by their paths from its folder."""
        files = _runs[self].imported().values() if self in _runs else ()
        return {Path(os.path.relpath(file.path, self.path.parent)).as_posix(): file for file in files}

    def neighbour_digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in sorted(self.neighbours().items())}

    def related(self) -> set[Path]:
        """The files of its project that its code imports or names anywhere, even in what has not run yet."""
        found, waiting = {self.path}, [self]
        while waiting:
            for path in set(_mentioned(waiting.pop(), _roots(self.path.parent))) - found:
                found.add(path)
                if path.suffix == ".py":
                    waiting.append(SourceFile.read(path))
        return found - {self.path}

    @property
    def fingerprint(self) -> str:
        """Its digest, which also changes with the code and the settings that it is `related` to."""
        related = self.related() | {file.path for file in self.neighbours().values()}
        files = [SourceFile.read(path).digest for path in sorted(related) if path.suffix in _CODE_AND_SETTINGS]
        return hashlib.sha256("".join([self.digest, *files]).encode()).hexdigest() if files else self.digest


def names_file(spec: str) -> bool:
    return spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")


def read_reference(spec: str) -> tuple[SourceFile, str]:
    if spec.endswith(".py"):
        raise InputError(f"Say which function or class of the file to use, as {spec}:NAME.")
    path, _, name = spec.rpartition(":")
    return SourceFile.read(Path(path)), name


def forget_runs() -> None:
    """Have every file run afresh when it is next loaded, and import its neighbours afresh."""
    while _runs:
        _forget_last_run()


def _forget_last_run() -> None:
    (run := next(reversed(_runs.values()))).make_way()
    _runs.popitem()
    sys.path[:] = [entry for entry in sys.path if entry not in run.folders() or entry in run.path_before]


def _roots(folder: Path) -> tuple[Path, Path]:
    """A file's folder, and the one above its package."""
    return folder, [folder, *takewhile(lambda above: (above / "__init__.py").is_file(), folder.parents)][-1].parent


def _mentioned(source: SourceFile, roots: tuple[Path, Path]) -> Iterator[Path]:
    nodes: list[ast.AST] = []
    with suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(source.code)))
    places = []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, above = getattr(node, "level", 0), getattr(node, "module", None) or ""
            bases = source.path.parents[level - 1 : level] if level else roots
            for parts in (f"{above}.{alias.name}".strip(".").split(".") for alias in node.names):
                # As Python does, from the first place that has it.
                base = next(
                    (own for own in bases if (own / f"{parts[0]}.py").is_file() or (own / parts[0]).is_dir()), None
                )
                packages = (
                    [base.joinpath(*parts[: n + 1]) for n in range(len(parts))] if base and parts[0] != "traso" else []
                )
                places += [path for own in packages for path in (own.with_name(f"{own.name}.py"), own / "__init__.py")]
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = [text for text in texts if re.fullmatch(r"[\w.-][\w ./-]{0,199}", text) and ".." not in text]
    folders = [roots[0], source.path.parent]
    folders += [folder / name for folder in folders for name in names if (folder / name).is_dir()]
    places += [folder / name for folder in folders for name in names]
    return filter(Path.is_file, places)


@dataclass
class _Run:
    module: ModuleType
    roots: tuple[Path, Path]
    before: set[str]  # the modules that were there already
    path_before: list[str]
    found: dict[str, SourceFile] = field(default_factory=dict)

    def folders(self) -> list[str]:
        """Where its neighbours are imported from: its roots, and the folders of its project that it put on the path."""
        added = [(entry, Path(entry).resolve()) for entry in sys.path if entry not in self.path_before]
        near = [
            entry
            for entry, path in added
            if self.roots[1] in (path, *path.parents) and not path.is_relative_to(sys.prefix)
        ]
        return [*map(str, self.roots), *near]

    def imported(self) -> dict[str, SourceFile]:
        if self is not next(reversed(_runs.values())):
            return self.found
        roots = [Path(folder).resolve() for folder in self.folders()]
        for name in sys.modules.keys() - self.before - self.found.keys():
            file = os.path.abspath(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")  # noqa: PTH100
            places = [root.joinpath(*name.split(".")) for root in roots]
            expected = [str(place) + ending for place in places for ending in (".py", f"{os.sep}__init__.py")]
            # torch writes a module of its own into a temporary folder.
            if file in expected and name.partition(".")[0] not in ("traso", "_remote_module_non_scriptable"):
                self.found[name] = SourceFile(Path(file), Path(file).read_bytes())
        return self.found

    def make_way(self) -> None:
        """Forget its imports, since another project may have a `layers.py` or a `models/` of its own."""
        for name in self.imported():
            for package in (name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)):
                if package not in self.before:
                    sys.modules.pop(package, None)


_runs: dict[SourceFile, _Run] = {}


def _run(source: SourceFile) -> _Run:
    if source in _runs:
        return _runs[source]
    folder, above = _roots(source.path.parent)
    module = ModuleType(f"traso_user_{source.digest[:16]}")
    module.__file__, module.__package__ = str(source.path), ".".join(folder.relative_to(above).parts)
    sys.modules[module.__name__] = module
    if _runs:
        next(reversed(_runs.values())).make_way()
    # After the libraries, so that the file's neighbours hide none, and before the folders of earlier files.
    earlier = {str(run.roots[0]): file.is_copy for file, run in _runs.items()}
    places = (n for n, entry in enumerate(sys.path) if entry in earlier and (n or earlier[entry]))
    place = 0 if source.is_copy else next(places, len(sys.path))
    run = _runs[source] = _Run(module, (folder, above), set(sys.modules), list(sys.path))
    sys.path[place:place] = [str(folder), str(above)]
    invalidate_caches()
    try:
        with blame_input(f"{source.path} failed when imported"):
            exec(compile(source.code, source.path, "exec"), vars(module))
    except BaseException as error:
        _forget_last_run()
        if isinstance(error, SystemExit):
            raise InputError(
                f'{source.path} exits when imported. Put what it does as a script under `if __name__ == "__main__":`.'
            ) from None
        raise
    # Unless it holds a package, the folder above may be anyone's, such as /tmp.
    if not (folder / "__init__.py").is_file():
        del sys.path[sys.path.index(str(above), place)]
    return run
