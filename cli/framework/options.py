"""Options that several commands share, and how their values are read."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from traso.errors import InputError
from traso.sizes import parse_duration, parse_number

INPUTS, ATTACKS, RUNTIME, OUTPUT = "Inputs", "Attack", "Runtime", "Output"
SEARCH, TRACKING, GATES = "Search", "MLflow", "Gates (exit status 3)"
DEFAULT_STORE = Path("traso-store")
METHODS_HELP = (
    "fgsm, bim, pgd, apgd, apgd-t, cw, deepfool, nearest, ensemble, autoattack, fab, square, rays, walk, adaptive, "
    "torchattacks:NAME or FILE.py:NAME, with commas between. pgd-20 takes 20 steps."
)


def number(text: object) -> float:
    try:
        return parse_number(str(text))
    except InputError as error:
        raise BadParameter(str(error)) from error


def option(help_text: str, panel: str, metavar: str | None = None, *, name: str = "", **more: Any) -> Any:
    """Declare an option in a panel of --help. Its `name` is by default that of its parameter."""
    return Option(*name.split(), help=help_text, rich_help_panel=panel, metavar=metavar, **more)


def number_option(help_text: str, panel: str) -> Any:
    return option(help_text, panel, "NUMBER", parser=number)


def words(values: list[str] | str | None) -> list[str]:
    """Split an option that can be repeated, or given once with commas, into its items."""
    found = ",".join([values] if isinstance(values, str) else values or []).split(",")
    return [word.strip() for word in found if word.strip()]


def numbers(values: list[str] | str | None) -> list[float]:
    return [parse_number(word) for word in words(values)]


def shape(text: str | None) -> tuple[int, int, int] | None:
    if text is None:
        return None
    sizes = words(text.replace("x", ","))
    if len(sizes) != 3 or not all(re.fullmatch("[0-9]{1,4}", size) and 0 < int(size) <= 8192 for size in sizes):
        raise InputError(f"Expected --input-size as C,H,W, such as 3,32,32; got {text!r}.")
    channels, height, width = map(int, sizes)
    if width <= 4 < channels:
        raise InputError(f"--input-size puts the channels first. Did you mean {width},{channels},{height}?")
    return channels, height, width


def sides(text: str | None) -> list[int]:
    found = words(text.replace("x", ",")) if text else []
    if len(found) > 2 or not all(re.fullmatch("[1-9][0-9]{0,4}", side) for side in found):
        raise InputError(f"Expected one side in pixels or two, such as 224 or 224,320; got {text!r}.")
    return list(map(int, found))


def pixel_range(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    with suppress(ValueError):
        black, white = map(float, words(text))
        if 0 < white - black < math.inf:
            return black, white
    raise InputError(f"Expected --pixel-range as BLACK,WHITE with the lower first, such as 0,4095; got {text!r}.")


def seconds(text: str | None) -> float:
    return math.inf if text is None else parse_duration(text)


def attack_settings(pairs: list[str] | None, **named: Any) -> dict[str, Any]:
    """Parse `--param KEY=VALUE`, and add the settings that have an option of their own."""
    settings = {key: value for key, value in named.items() if value is not None}
    for pair in pairs or []:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key:
            raise InputError(f"Expected --param KEY=VALUE, got {pair!r}.")
        settings[key.replace("-", "_")] = _value(text)
    return settings


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for read in (int, parse_number):
        with suppress(ValueError):
            return read(text)
    return text


Pipe = Annotated[str | None, Argument(metavar="-", help="Read the step before from stdin.", show_default=False)]
Model = Annotated[str | None, option("A model, or a name that import-model takes.", INPUTS, "ARTIFACT")]
Data = Annotated[str | None, option("A dataset, or a name, folder or file that import-data takes.", INPUTS, "ARTIFACT")]
Strategy = Annotated[str | None, option("A strategy to start from.", INPUTS, "ARTIFACT")]
Detector = Annotated[str | None, option("A detector.", INPUTS, "ARTIFACT")]
Adversarial = Annotated[list[str] | None, option("An adversarial set. Can be repeated.", INPUTS, "ARTIFACT")]
Trust = Annotated[Path | None, option("The Python file or program of someone else's model.", INPUTS, "FILE")]
ModelName = Annotated[str | None, option("What reports and MLflow call the model.", OUTPUT, "TEXT", name="--name")]
OnError = Annotated[str, option("What to do about an image that cannot be read.", INPUTS, "stop|skip")]
PixelRange = Annotated[str | None, option("Of images that are not 8-bit, such as 0,4095.", INPUTS, "BLACK,WHITE")]
Limit = Annotated[int | None, option("Use a seeded sample of so many images.", INPUTS, min=1)]
First = Annotated[int | None, option("Use the first so many test images, as leaderboards do.", INPUTS, min=1)]

Seed = Annotated[int, option("Decides every random choice.", RUNTIME)]
Device = Annotated[str, option("cpu, cuda, cuda:N, mps, or the best there is.", RUNTIME)]
Precision = Annotated[str, option("auto, float32 or bfloat16, for searching. Verdicts are float32.", RUNTIME)]
BatchSize = Annotated[
    int | None, option("Images in a pass. By default 128 to train, else sized to fit.", RUNTIME, min=1)
]
Compile = Annotated[bool | None, option("By default, for long jobs.", RUNTIME, name="--compile/--no-compile")]

Out = Annotated[Path | None, option("Also write the artifact here.", OUTPUT, "FILE")]
StoreFolder = Annotated[Path, option("Where artifacts are kept.", OUTPUT, "DIR", name="--store", envvar="TRASO_STORE")]
NoTrack = Annotated[bool, option("Log nothing to MLflow.", TRACKING, name="--no-track/--track")]
Experiment = Annotated[
    str | None, option("By default the pipe's, else traso.", TRACKING, "NAME", envvar="TRASO_EXPERIMENT")
]
Tag = Annotated[list[str] | None, option("Can be repeated.", TRACKING, "KEY=VALUE")]
Json = Annotated[bool, option("One line of JSON, even on a terminal.", OUTPUT, name="--json")]
Quiet = Annotated[bool, option("No progress; only warnings.", OUTPUT, name="--quiet")]

Eps = Annotated[
    list[str] | None, option("Budgets, such as 8/255 or 2/255,4/255. By default the model's.", ATTACKS, "SIZES")
]
OneEps = Annotated[float | None, number_option("The budget. By default the model's, else 8/255.", ATTACKS)]
Norm = Annotated[str | None, option("linf, l2, l1 or l0. By default that of the inputs, or linf.", ATTACKS)]
_THREAT = "linf:8/255, l2:0.5, l1:12, l0:10, patch:5, spatial:30,3 or any. Repeat it for a union."
Threat = Annotated[list[str] | None, option(_THREAT, ATTACKS, "NAME:SIZE")]
Steps = Annotated[int | None, option("Steps of an iterative attack.", ATTACKS)]
StepSize = Annotated[float | None, number_option("Of BIM and PGD. By default ε/4.", ATTACKS)]
Restarts = Annotated[int | None, option("Random starts of PGD and APGD.", ATTACKS)]
Param = Annotated[list[str] | None, option("Any other setting. Can be repeated.", ATTACKS, "KEY=VALUE")]
Engine = Annotated[str, option("The genetic algorithm's library: pymoo or geatpy.", SEARCH)]
FitnessWeights = Annotated[str | None, option("Of the loss under attack, and of the clean loss.", SEARCH, "A,B")]
EpsFloor = Annotated[float | None, number_option("The least ε to try, as a multiple of the budget.", SEARCH)]
Suite = Annotated[str | None, option("paper-training or paper-detection.", ATTACKS)]
Access = Annotated[
    str | None,
    option("What the attacker gets. By default the most that the model gives.", ATTACKS, "gradients|scores|labels"),
]
Queries = Annotated[int | None, option("For each image, of an attack that only asks. By default 5,000.", ATTACKS)]
Quantize = Annotated[bool, option("Keep examples to what an 8-bit file can carry.", ATTACKS, name="--quantize")]
