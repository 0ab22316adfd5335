"""The Python files that this user has named. They are kept for the user, since stores are passed around."""

import os
import re
import uuid
from pathlib import Path

from platformdirs import user_data_path

from traso.errors import InputError
from traso.usercode import SourceFile


def remember(source: SourceFile) -> None:
    """Keep a copy, so that a model still loads after its file has been edited or moved."""
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in ((".origin", os.fsencode(source.path)), (".py", source.code)):
        draft = folder / f"{uuid.uuid4().hex}.part"
        draft.write_bytes(content)
        draft.replace(folder / f"{source.digest}{suffix}")


def recall(digest: str, name: str) -> SourceFile:
    copy = _folder() / f"{digest}.py"
    if re.fullmatch("[0-9a-f]{64}", digest) and copy.is_file():
        source = SourceFile(Path(os.fsdecode(copy.with_suffix(".origin").read_bytes())), copy.read_bytes())
        if source.digest == digest:
            return source
    raise InputError(
        f"This needs a Python file, {name} (SHA-256 {digest[:16]}…), that you have not named before. "
        "If you trust that file, add --trust and its path."
    )


def _folder() -> Path:
    return user_data_path("traso") / "sources"
