"""What an artifact cannot say, since it is never edited: which later steps made it again, and how each step ended."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

Status = Literal["FINISHED", "FAILED", "KILLED"]


class Ending(BaseModel, defer_build=True):
    experiment: str | None
    outputs: list[str]
    status: Status


def write_ending(store_root: Path, step: str, ending: Ending, draft: Path) -> None:
    """Record how a step ended, in a file of its own, since appending to one is unsafe on a shared disk."""
    (store_root / "steps").mkdir(exist_ok=True)
    draft.write_text(ending.model_dump_json(), encoding="utf-8")
    draft.replace(store_root / "steps" / f"{step}.json")


def endings(store_root: Path) -> Iterator[tuple[Path, Ending]]:
    for path in store_root.glob("steps/*.json"):
        with suppress(OSError, ValidationError):
            yield path, Ending.model_validate_json(path.read_bytes())
