"""The least of a user's project that a model or a detector needs in order to answer. The rest may hold secrets."""

import ast
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from traso.errors import suppress_failure
from traso.store import trust
from traso.usercode import SourceFile, forget_runs

T = TypeVar("T")
Statement = tuple[Path, ast.stmt]


@dataclass(frozen=True)
class Bundle:
    main: Path
    files: dict[Path, bytes]  # by their paths within the bundle

    @property
    def names(self) -> list[str]:
        """The names of the files that hold anything of the user's, from the main file's folder."""
        held = (path for path, content in self.files.items() if content.strip())
        return sorted(Path(os.path.relpath(path, self.main.parent)).as_posix() for path in held)

    def write(self, folder: Path) -> SourceFile:
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return SourceFile(folder / self.main, self.files[self.main], is_copy=True)


def least_bundle(needed: trust.Needed, checks: Sequence[Callable[[SourceFile], bool]], scratch: Path) -> Bundle | None:
    """Leave out each file, and each statement at the top of a module, without which it passes the checks.

    None if it does not do so, away from its project, even with all the files that it imports or names.
    """

    def works(bundle: Bundle) -> bool:
        (folder := scratch.absolute() / uuid.uuid4().hex).mkdir(parents=True)
        forget_runs()
        try:
            with suppress_failure(), chdir(folder):
                source = bundle.write(folder / "project")
                return all(check(source) for check in checks)
            return False
        finally:
            forget_runs()

    whole = next(filter(works, (_whole(source, needed[2]) for source in trust.recall(*needed))), None)
    if whole is None:
        return None
    data = [path for path in whole.files if path.suffix != ".py"]
    fewer = _without_data(whole, _spare(data, lambda paths: works(_without_data(whole, paths))))
    trees = {path: ast.parse(code) for path, code in fewer.files.items() if path.suffix == ".py"}
    statements = [(path, own) for path, tree in trees.items() for node in tree.body for own in _one_name_each(node)]

    def shaken(spare: Sequence[Statement]) -> Bundle:
        kept = _with_all_they_use([own for own in statements if own not in spare], statements)
        code = {path: "".join(f"{ast.unparse(node)}\n" for own, node in kept if own == path).encode() for path in trees}
        return replace(fewer, files=fewer.files | code)

    if not works(least := shaken(_spare(statements, lambda spare: works(shaken(spare))))):
        least = fewer
    # A file that it names by its whole path is there for the trial, and not for the server.
    code = b"\n".join(least.files[path] for path in trees).decode(errors="replace")
    texts = re.findall(r"""['"]([^'"\n]+)['"]""", code)
    return None if any(os.path.isabs(text) and os.path.isfile(text) for text in texts) else least  # noqa: PTH113, PTH117


def _whole(source: SourceFile, neighbours: Mapping[str, str]) -> Bundle:
    paths = {source.path, *source.related(), *((source.path.parent / name).resolve() for name in neighbours)}
    # The topmost folder keeps its name, by which the files may import each other.
    root = Path(os.path.commonpath([path.parent for path in paths])).parent
    files = {path.relative_to(root): source.code if path == source.path else path.read_bytes() for path in paths}
    return Bundle(source.path.relative_to(root), dict(sorted(files.items())))


def _spare(items: Sequence[T], works_without: Callable[[Sequence[T]], bool], gone: Sequence[T] = ()) -> list[T]:
    """Find, by halving, those of the items that can go as well as `gone`."""
    if not items or works_without([*gone, *items]):
        return list(items)
    if len(items) == 1:
        return []
    first = _spare(items[: len(items) // 2], works_without, gone)
    return first + _spare(items[len(items) // 2 :], works_without, [*gone, *first])


def _without_data(bundle: Bundle, paths: Sequence[Path]) -> Bundle:
    return replace(bundle, files={path: content for path, content in bundle.files.items() if path not in paths})


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [name], node.level) for name in node.names]
    return [node]


def _with_all_they_use(needed: Sequence[Statement], statements: Sequence[Statement]) -> list[Statement]:
    """Add whatever defines or changes a name that they mention, since it may matter in a branch that no trial took."""
    kept, defined = set(needed), {own: _defined(own[1]) for own in statements}
    while True:
        nodes = [node for _, statement in kept for node in ast.walk(statement)]
        mentioned = {"*", *(getattr(node, key, None) for node in nodes for key in ("id", "attr", "name"))}
        if kept >= (more := {own for own in statements if defined[own] & mentioned}):
            return [own for own in statements if own in kept]
        kept |= more


def _defined(node: ast.AST) -> set[str]:
    """The names that a statement at the top of a module binds, or stores into."""
    if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
        return set()
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        is_future = getattr(node, "module", None) == "__future__"
        return {"*" if is_future else alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        # Keys are often put into the environment.
        target = ast.unparse(node)
        return set() if "environ" in target else set(re.findall(r"\w+", target)[:1]) | _within(node)
    return _within(node)


def _within(node: ast.AST) -> set[str]:
    return {name for child in ast.iter_child_nodes(node) for name in _defined(child)}
