"""The Python files and programs that this user has named. Kept for the user, since stores are passed around."""

import hashlib
import itertools
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from platformdirs import user_data_path

from traso.errors import InputError
from traso.models.classifier import ModelCard
from traso.models.formats.table import PROGRAMS, form_of
from traso.usercode import SourceFile

# A file's SHA-256, its name, and the SHA-256 of each of its neighbours.
Needed = tuple[str, str, Mapping[str, str]]
Recall = Callable[[str, str, Mapping[str, str]], Iterator[SourceFile]]
_MOST_ORIGINS = 20


def needed(digest: str | None, reference: str, neighbours: Mapping[str, str]) -> Needed | None:
    return (digest, reference.rpartition(":")[0], neighbours) if digest else None


def remember(source: SourceFile) -> None:
    """Keep copies, of its neighbours too, so that a model still loads after they have been edited or moved."""
    for neighbour in source.neighbours().values():
        _write(_folder() / "neighbours" / f"{neighbour.digest}.py", neighbour.code)
    # Copies of a project share its files' hashes, and may differ in whatever else those read.
    earlier = [os.fsencode(path) for path in _origins(source.digest) if path != source.path]
    _write(_folder() / f"{source.digest}.earlier", b"\0".join(earlier[:_MOST_ORIGINS]))
    _write(_folder() / f"{source.digest}.origin", os.fsencode(source.path))
    _write(_folder() / f"{source.digest}.py", source.code)


def remember_file(path: Path) -> None:
    """Trust a Python file, or a program of torch's."""
    source = SourceFile.read(path)
    if zipfile.is_zipfile(source.path):
        _write(_mark(source.code), b"")
    else:
        remember(source)


def remember_program(card: ModelCard) -> None:
    """Note the hash of a model's program, if it has one. Its artifact holds the program itself."""
    if form_of(card) in PROGRAMS:
        _write(_mark(card.definition or b""), b"")


def check_program(card: ModelCard) -> None:
    if form_of(card) in PROGRAMS and not (mark := _mark(card.definition or b"")).is_file():
        raise InputError(
            f"This needs a program, {card.architecture.partition(':')[2]} (SHA-256 {mark.stem[:16]}…), that you have "
            "not named before, and that could run any code. If you trust that file, add --trust and its path."
        )


def _mark(program: bytes) -> Path:
    return _folder() / f"{hashlib.sha256(program).hexdigest()}.program"


def recall(digest: str, name: str, neighbours: Mapping[str, str]) -> Iterator[SourceFile]:
    """Yield the file and its neighbours as they were, at each place where it was named, the latest first."""
    code = _kept(_folder(), digest)
    if code is None or not _origins(digest):
        raise InputError(
            f"This needs a Python file, {name} (SHA-256 {digest[:16]}…), that you have not named before. "
            "If you trust that file, add --trust and its path."
        )
    sources = [SourceFile(path, code) for path in _origins(digest)]
    places = [[source.path.parent / path for path in neighbours if _is_module(path)] for source in sources]
    in_place = [list(map(_digest_at, own)) == list(neighbours.values()) for own in places]
    yield from itertools.compress(sources, in_place)
    if not all(in_place):
        tree = hashlib.sha256(repr((digest, sorted(neighbours.items()))).encode()).hexdigest()
        yield _lay_out(sources[0], neighbours, _folder() / "projects" / tree)


def _lay_out(source: SourceFile, neighbours: Mapping[str, str], folder: Path) -> SourceFile:
    """Write the file and its neighbours under `folder`, placed as they were among each other."""
    levels = 1 + max((path.split("/").count("..") for path in neighbours), default=0)
    home = folder.joinpath(*source.path.parent.parts[1:][-levels:])
    for path, digest in neighbours.items():
        place = Path(os.path.normpath(home / path))
        inside = _is_module(path) and place.is_relative_to(folder)
        code = _kept(_folder() / "neighbours", digest) if inside else None
        if code is None and inside and _digest_at(source.path.parent / path) == digest:
            code = (source.path.parent / path).read_bytes()
        if code is None:
            raise InputError(
                f"{source.path.name} was used with another {path} (SHA-256 {digest[:16]}…) than is beside it. "
                f"Put that one there, and add --trust {source.path.name}."
            )
        _write(place, code)
    _write(home / source.path.name, source.code)
    return SourceFile(home / source.path.name, source.code, is_copy=True)


def _origins(digest: str) -> list[Path]:
    lists = [path for ending in ("origin", "earlier") if (path := _folder() / f"{digest}.{ending}").is_file()]
    return [Path(os.fsdecode(path)) for listed in lists for path in listed.read_bytes().split(b"\0") if path]


def _is_module(path: str) -> bool:
    return path.endswith(".py") and not PurePosixPath(path).is_absolute() and not re.search(r"[\\:\0]", path)


def _digest_at(path: Path) -> str | None:
    return SourceFile.read(path).digest if path.is_file() else None


def _kept(folder: Path, digest: str) -> bytes | None:
    copy = folder / f"{digest}.py"
    return copy.read_bytes() if re.fullmatch("[0-9a-f]{64}", digest) and _digest_at(copy) == digest else None


def _write(path: Path, content: bytes) -> None:
    # A job on a cluster may find the home folder read-only, and then needs only what is there.
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{uuid.uuid4().hex}.part")
        draft.write_bytes(content)
        draft.replace(path)


def _folder() -> Path:
    return user_data_path("traso") / "sources"
