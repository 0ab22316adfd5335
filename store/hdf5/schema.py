"""What the JSON attributes of each kind must hold. A digest shows that a file is whole, not that traso wrote it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError

from traso.data.dataset import MAX_CLASSES
from traso.errors import check_choice
from traso.threats.table import THREATS

Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 40)]
Number = Annotated[float, Field(ge=-1e308, le=1e308)]
Shape = Annotated[list[Annotated[int, Field(gt=0, le=1 << 20)]], Field(min_length=3, max_length=3)]
Figures = dict[str, Number | bool | None]
Some = Field(min_length=1)


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)
    __pydantic_extra__: dict[str, JsonValue]


class _Figures(_Part):
    __pydantic_extra__: Figures  # type: ignore[assignment]


class _Budget(_Part):
    norm: Annotated[str, AfterValidator(lambda name: check_choice(name, THREATS, "norm"))]
    eps: Annotated[float, Field(ge=0, le=1e30)] | None
    quantize: bool


class _Attack(_Part):
    name: str


class StoredExamination(_Part):
    part: Count
    width: Annotated[int, Field(gt=0, le=1 << 30)]
    scale: Literal["logits", "probabilities", "sigmoids"]
    batches: Literal["any", "two or more", "one"]
    shape: Annotated[list[Annotated[int, Field(gt=0, le=8192)]], Field(min_length=3, max_length=3)]
    scores: Annotated[list[Annotated[list[Number], Some]], Some]


class _Provenance(_Part):
    examination: StoredExamination | None = None
    created: str = ""
    command: str = ""
    arguments: list[str] = []
    versions: dict[str, str] = {}
    on_the_way: bool = False
    step: Annotated[str, Field(pattern="^[0-9a-f]*$")] = ""
    started: str = ""
    title: str = ""
    label: str = ""
    options: dict[str, str] = {}
    experiment: str | None = None
    tags: dict[str, str] = {}


class _Dataset(_Part):
    classes: Annotated[list[str], Field(max_length=MAX_CLASSES)]
    channels: Annotated[int, Field(gt=0, le=1 << 20)]
    size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None
    flips: bool
    pixel_range: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = None


class _Card(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)
    architecture: str
    arguments: dict[str, Annotated[int, Field(ge=0, le=MAX_CLASSES)]]
    source: Digest | None
    mean: list[Number]
    std: list[Number]
    input_size: Shape | None
    resize: Count | None
    interpolation: str
    squash: bool = False
    classes: Annotated[list[str], Field(max_length=MAX_CLASSES)]
    budget: _Budget | None
    head: str | None = None
    neighbours: dict[str, Digest] = {}
    pad: bool = False
    output: str | None = None
    bgr: bool | None = None
    exif: bool | None = None
    resize_all: bool | None = None
    class_order: str | None = None
    stated: list[str] = []


class _Recipe(_Part):
    method: str


class _Model(_Part):
    model: _Card
    recipe: _Recipe = _Recipe.model_construct()
    checkpoint: str = ""


class _Checkpoint(_Figures):
    epoch: Count


class _ModelResults(_Figures):
    checkpoints: dict[str, _Checkpoint] = {}


class _Strategy(_Part):
    budget: _Budget


class _Adversarial(_Strategy):
    attack: _Attack


class _State(_Part):
    layers: list[str] = []


class _Detector(_Part):
    method: str
    transform: str = ""
    source: Digest | None = None
    neighbours: dict[str, Digest] = {}
    state: _State = _State.model_construct()
    lower_count: Count
    upper_count: Annotated[Count, Field(gt=0)]
    cuts: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = None
    shape: Shape
    fitted_on: list[str] = []


class _Detections(_Part):
    sets: Annotated[list[str], Some]


class _Column(_Strategy):
    label: str


class _Evaluation(_Part):
    columns: list[_Column]
    attacks: list[_Attack]
    budgets: Annotated[list[_Budget], Some]


class _EvaluationResults(_Figures):
    findings: dict[str, str]
    reliable: bool


class _Sweep(_Part):
    transforms: Annotated[list[str], Some]
    families: Annotated[list[str], Some]


# For each kind: its settings, its results, and the inputs that it cannot be without.
_SCHEMAS: dict[str, tuple[type[_Part], type[_Part], tuple[str, ...]]] = {
    "dataset": (_Dataset, _Figures, ()),
    "model": (_Model, _ModelResults, ()),
    "strategy": (_Strategy, _Figures, ()),
    "adversarial": (_Adversarial, _Figures, ("model", "dataset")),
    "detector": (_Detector, _Figures, ("model",)),
    "detections": (_Detections, _Figures, ("detector",)),
    "evaluation": (_Evaluation, _EvaluationResults, ("model", "dataset")),
    "sweep": (_Sweep, _Figures, ("model",)),
}
KINDS = tuple(_SCHEMAS)


class _Root(_Part):
    digest: Digest
    inputs: dict[str, Annotated[list[Digest], Some]]
    provenance: _Provenance


def check_attributes(kind: str, digest: str, parts: dict[str, Any]) -> None:
    settings, results, needed = _SCHEMAS.get(kind, (_Part, _Part, ("",)))
    try:
        _Root.model_validate({"digest": digest, "inputs": parts["inputs"], "provenance": parts["provenance"]})
        settings.model_validate(parts["settings"])
        results.model_validate(parts["results"])
    except ValidationError as error:
        raise ValueError(f"its {'.'.join(map(str, error.errors()[0]['loc'][:4]))} is missing or not valid") from None
    if not set(needed) <= parts["inputs"].keys() <= set(KINDS):
        raise ValueError("its kind or its inputs are not valid")
