"""The parts from which each kind's JSON attributes are checked. A digest shows only that a file is whole."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 40)]
Number = Annotated[float, Field(ge=-1e308, le=1e308)]
Side = Annotated[int, Field(gt=0, le=1 << 20)]
Shape = Annotated[list[Side], Field(min_length=3, max_length=3)]
NonEmpty, Pair = Field(min_length=1), Field(min_length=2, max_length=2)


class Schema(BaseModel):
    """A JSON object. It may have keys that a later release added."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)
    __pydantic_extra__: dict[str, JsonValue]

    @classmethod
    def check(cls, value: Any) -> None:
        try:
            cls.model_validate(value)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"][:4]))
            raise ValueError(f"its {key} is missing or not valid") from None


class Results(Schema):
    """A JSON object whose undeclared values are numbers, Booleans or null."""

    __pydantic_extra__: dict[str, Number | bool | None]  # type: ignore[assignment]


class StoredExamination(Schema):
    part: Count
    width: Annotated[int, Field(gt=0, le=1 << 30)]
    scale: Literal["logits", "probabilities", "sigmoids"]
    batches: Literal["any", "two or more", "one"]
    shape: Annotated[list[Annotated[int, Field(gt=0, le=8192)]], Field(min_length=3, max_length=3)]
    scores: Annotated[list[Annotated[list[Number], NonEmpty]], NonEmpty]


class _Provenance(Schema):
    examination: StoredExamination | None = None
    created: str = ""
    command: str = ""
    arguments: list[str] = []
    versions: dict[str, str] = {}
    on_the_way: bool = False
    baseline: str = ""
    step: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    started: str = ""
    title: str = ""
    label: str = ""
    options: dict[str, str] = {}
    experiment: str | None = None
    tags: dict[str, str] = {}


class Root(Schema):
    """The attributes that are the same for every kind."""

    digest: Digest
    inputs: dict[str, Annotated[list[Digest], NonEmpty]]
    provenance: _Provenance
