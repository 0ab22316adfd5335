"""The least of a user's project that a model or a detector needs in order to answer. The rest may hold secrets."""

import ast
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from traso.errors import suppress_failure
from traso.store import trust
from traso.usercode import SourceFile, forget_runs

T = TypeVar("T")
# Any use of this fails, so what is left out cannot change an answer unnoticed.
_LEFT_OUT = b'type("LeftOut", (), {"__bool__": None, "__eq__": None})()'
_STUB = b'''"""Left out of the export, which answers without it."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return %s
''' % (_LEFT_OUT,)


@dataclass(frozen=True)
class Bundle:
    main: Path
    files: dict[Path, bytes]  # by their paths within the bundle

    @property
    def names(self) -> list[str]:
        """Of the files that hold anything of the user's, from the main file's folder."""
        held = (path for path, content in self.files.items() if content not in (_STUB, b""))
        return sorted(Path(os.path.relpath(path, self.main.parent)).as_posix() for path in held)

    def write(self, folder: Path) -> SourceFile:
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        return SourceFile(folder / self.main, self.files[self.main], is_copy=True)


def least_bundle(needed: trust.Needed, answers: Callable[[SourceFile], bool], scratch: Path) -> Bundle | None:
    """Leave out each file, and each text among the settings, without which it `answers` as before.

    None if it does not do so, away from its project, even with all the files that it imports or names.
    """

    def works(bundle: Bundle) -> bool:
        (folder := scratch.absolute() / uuid.uuid4().hex).mkdir(parents=True)
        forget_runs()
        try:
            with suppress_failure(), chdir(folder):
                return answers(bundle.write(folder / "project"))
            return False
        finally:
            forget_runs()

    whole = next(filter(works, (_whole(source, needed[2]) for source in trust.recall(*needed))), None)
    if whole is None:
        return None
    others = [path for path, content in whole.files.items() if content and path != whole.main]
    fewer = _without_files(whole, _spare(others, lambda paths: works(_without_files(whole, paths))))
    texts = [(path, text) for path, content in fewer.files.items() if path.suffix == ".py" for text in _texts(content)]
    return _without_texts(fewer, _spare(texts, lambda some: works(_without_texts(fewer, some))))


def _whole(source: SourceFile, neighbours: Mapping[str, str]) -> Bundle:
    paths = {source.path, *source.related(), *((source.path.parent / name).resolve() for name in neighbours)}
    # The topmost folder keeps its name, by which the files may import each other.
    root = Path(os.path.commonpath([path.parent for path in paths])).parent
    files = {path.relative_to(root): source.code if path == source.path else path.read_bytes() for path in paths}
    return Bundle(source.path.relative_to(root), dict(sorted(files.items())))


def _spare(items: Sequence[T], works_without: Callable[[Sequence[T]], bool], gone: Sequence[T] = ()) -> list[T]:
    """Those of the items that can go as well as `gone`, found by halving."""
    if not items or works_without([*gone, *items]):
        return list(items)
    if len(items) == 1:
        return []
    first = _spare(items[: len(items) // 2], works_without, gone)
    return first + _spare(items[len(items) // 2 :], works_without, [*gone, *first])


def _without_files(bundle: Bundle, paths: Sequence[Path]) -> Bundle:
    return replace(bundle, files=bundle.files | {path: _STUB if path.suffix == ".py" else b"" for path in paths})


def _texts(code: bytes) -> Iterator[slice]:
    """Where the texts lie that are assigned or passed outside any function."""
    starts = [0]
    for line in code.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    waiting: list[tuple[ast.AST, bool]] = [(ast.parse(code), False)]
    while waiting:
        node, is_value = waiting.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and is_value:
            last = starts[(node.end_lineno or 0) - 1] + (node.end_col_offset or 0)
            yield slice(starts[node.lineno - 1] + node.col_offset, last)
        elif not isinstance(node, ast.FunctionDef | ast.JoinedStr):
            is_value = is_value or isinstance(node, ast.Assign | ast.AnnAssign | ast.Call)
            children = node.values if isinstance(node, ast.Dict) else ast.iter_child_nodes(node)
            waiting += [(child, is_value) for child in children]


def _without_texts(bundle: Bundle, texts: Sequence[tuple[Path, slice]]) -> Bundle:
    files = dict(bundle.files)
    for path, place in sorted(texts, key=lambda text: -text[1].start):
        files[path] = files[path][: place.start] + _LEFT_OUT + files[path][place.stop :]
    return replace(bundle, files=files)
