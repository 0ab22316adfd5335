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
from traso.store.statements import Statement, statements_of, with_all_that_matters
from traso.usercode import SourceFile, forget_runs

T = TypeVar("T")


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


def least_bundle(
    needed: trust.Needed, checks: Mapping[str, Callable[[SourceFile], bool]], scratch: Path
) -> Bundle | None:
    """Leave out each file, and each statement at the top of a module, without which it passes the checks.

    There is a check for each name that is loaded from the file. None if it fails one, away from its project,
    even with all the files that it imports or names.
    """

    def works(bundle: Bundle) -> bool:
        (folder := scratch.absolute() / uuid.uuid4().hex).mkdir(parents=True)
        forget_runs()
        try:
            with suppress_failure(), chdir(folder):
                source = bundle.write(folder / "project")
                return all(check(source) for check in checks.values())
            return False
        finally:
            forget_runs()

    whole = next(filter(works, (_whole(source, needed[2]) for source in trust.recall(*needed))), None)
    if whole is None:
        return None
    data = [path for path in whole.files if path.suffix != ".py"]
    fewer = _without_data(whole, _spare(data, lambda paths: works(_without_data(whole, paths))))
    modules = {path: code for path, code in fewer.files.items() if path.suffix == ".py"}
    statements = statements_of(modules)

    def shaken(spare: Sequence[Statement]) -> Bundle:
        kept = with_all_that_matters([own for own in statements if own not in spare], checks, statements)
        code = {
            path: "".join(f"{ast.unparse(node)}\n" for own, node in kept if own == path).encode() for path in modules
        }
        return replace(fewer, files=fewer.files | code)

    if not works(least := shaken(_spare(statements, lambda spare: works(shaken(spare))))):
        least = fewer
    # A file that it names by its whole path is there for the trial, and not for the server.
    code = b"\n".join(least.files[path] for path in modules).decode(errors="replace")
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
