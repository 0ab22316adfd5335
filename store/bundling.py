"""The least of a user's project that a model or a detector needs in order to answer. The rest may hold secrets."""

import ast
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path

from traso.errors import suppress_failure
from traso.store import trust
from traso.store.statements import Statement, statements_of, with_all_that_matters
from traso.usercode import SourceFile, forget_runs


@dataclass(frozen=True)
class Bundle:
    main: Path
    files: dict[Path, bytes]  # by their paths within the bundle
    is_trimmed: bool = False  # whether its Python files have lost their comments and spare statements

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
    """Leave out each top-level statement, and then each unnamed file, without which it passes the checks.

    There is a check for each name that is loaded from the file. None if it fails one, away from its project,
    even with all the files that it imports or names.
    """

    def new_folder() -> Path:
        (folder := scratch.absolute() / uuid.uuid4().hex).mkdir(parents=True)
        return folder

    def works(bundle: Bundle) -> bool:
        folder = new_folder()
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
    modules = {path: code for path, code in whole.files.items() if path.suffix == ".py"}
    statements = statements_of(modules)

    def shaken(spare: Sequence[Statement]) -> Bundle:
        kept = with_all_that_matters([own for own in statements if own not in spare], checks, statements)
        code = {
            path: "".join(f"{ast.unparse(node)}\n" for own, node in kept if own == path).encode() for path in modules
        }
        return replace(whole, files=whole.files | code, is_trimmed=True)

    if not works(fewer := shaken(_spare(statements, lambda spare: works(shaken(spare))))):
        fewer = whole
    # A file that the remaining code names may be read in a branch that no trial took.
    unnamed = _unnamed_data(fewer, new_folder())
    least = _without_data(fewer, _spare(unnamed, lambda paths: works(_without_data(fewer, paths))))
    # A file that it names by its whole path is there for the trial, and not for the server.
    code = b"\n".join(least.files[path] for path in modules).decode(errors="replace")
    texts = re.findall(r"""['"]([^'"\n]+)['"]""", code)
    return None if any(path.is_absolute() and path.is_file() for path in map(Path, texts)) else least


def _whole(source: SourceFile, neighbours: Mapping[str, str]) -> Bundle:
    modules = [source, *(SourceFile.read(source.path.parent / name) for name in neighbours)]
    paths = {path for module in modules for path in (module.path, *module.related())}
    # The topmost folder keeps its name, by which the files may import each other.
    root = Path(os.path.commonpath([path.parent for path in paths])).parent
    files = {path.relative_to(root): source.code if path == source.path else path.read_bytes() for path in paths}
    return Bundle(source.path.relative_to(root), dict(sorted(files.items())))


def _spare[T](items: Sequence[T], works_without: Callable[[Sequence[T]], bool], gone: Sequence[T] = ()) -> list[T]:
    """Find, by halving, those of the items that can go as well as `gone`."""
    if not items or works_without([*gone, *items]):
        return list(items)
    if len(items) == 1:
        return []
    first = _spare(items[: len(items) // 2], works_without, gone)
    return first + _spare(items[len(items) // 2 :], works_without, [*gone, *first])


def _unnamed_data(bundle: Bundle, folder: Path) -> list[Path]:
    """The files other than code that none of the bundle's modules names."""
    bundle.write(folder := folder.resolve())
    modules = [SourceFile(folder / path, code) for path, code in bundle.files.items() if path.suffix == ".py"]
    named = {path for module in modules for path in module.related()}
    return [path for path in bundle.files if path.suffix != ".py" and folder / path not in named]


def _without_data(bundle: Bundle, paths: Sequence[Path]) -> Bundle:
    return replace(bundle, files={path: content for path, content in bundle.files.items() if path not in paths})
