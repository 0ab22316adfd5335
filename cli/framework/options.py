"""Options that several commands share, and how their values are read."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from traso.errors import InputError
from traso.sizes import parse_number

INPUTS, ATTACKS, RUNTIME, OUTPUT = "Inputs", "Attack", "Runtime", "Output"
TRACKING, GATES = "MLflow", "Gates (exit status 3)"
DEFAULT_STORE = Path("traso-store")
METHODS_HELP = (
    "fgsm, bim, pgd, apgd, apgd-t, cw, deepfool, ensemble, autoattack, fab, square, adaptive, "
    "torchattacks:NAME or FILE.py:NAME, with commas between. pgd-20 takes 20 steps."
)


def number(text: object) -> float:
    try:
        return parse_number(str(text))
    except InputError as error:
        raise BadParameter(str(error)) from error


def number_option(help_text: str, panel: str | None = None) -> Any:
    return Option(parser=number, metavar="NUMBER", help=help_text, rich_help_panel=panel)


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
    if text is None:
        return math.inf
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhdw])", text.strip())
    if found is None:
        raise InputError(f"Expected a time with its unit, such as 90s, 45m, 3h or 30d; got {text!r}.")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[found[2]]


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


def _artifact(help_text: str) -> Any:
    return Option(help=help_text, metavar="ARTIFACT", rich_help_panel=INPUTS)


Pipe = Annotated[str | None, Argument(metavar="-", help="Read the step before from stdin.", show_default=False)]
Model = Annotated[str | None, _artifact("A model, or a name that import-model takes.")]
Data = Annotated[str | None, _artifact("A dataset, or a name, folder or file that import-data takes.")]
Strategy = Annotated[str | None, _artifact("A strategy to start from.")]
Detector = Annotated[str | None, _artifact("A detector.")]
Adversarial = Annotated[list[str] | None, _artifact("An adversarial set. Can be repeated.")]
Trust = Annotated[
    Path | None,
    Option(metavar="FILE.py", help="The Python file that builds someone else's model.", rich_help_panel=INPUTS),
]
OnError = Annotated[
    str, Option(metavar="stop|skip", help="What to do about an image that cannot be read.", rich_help_panel=INPUTS)
]
PixelRange = Annotated[
    str | None,
    Option(metavar="BLACK,WHITE", help="Of images that are not 8-bit, such as 0,4095.", rich_help_panel=INPUTS),
]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of so many images.", rich_help_panel=INPUTS)]

Seed = Annotated[int, Option(help="Decides every random choice.", rich_help_panel=RUNTIME)]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N, mps, or the best there is.", rich_help_panel=RUNTIME)]
Precision = Annotated[
    str, Option(help="auto, float32 or bfloat16, for searching. Verdicts are float32.", rich_help_panel=RUNTIME)
]
BatchSize = Annotated[
    int | None,
    Option(min=1, help="Images in a pass. By default 128 to train, else sized to fit.", rich_help_panel=RUNTIME),
]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="By default, for long jobs.", rich_help_panel=RUNTIME)
]

Out = Annotated[Path | None, Option(metavar="FILE", help="Also write the artifact here.", rich_help_panel=OUTPUT)]
StoreFolder = Annotated[
    Path,
    Option("--store", metavar="DIR", envvar="TRASO_STORE", help="Where artifacts are kept.", rich_help_panel=OUTPUT),
]
NoTrack = Annotated[bool, Option("--no-track/--track", help="Log nothing to MLflow.", rich_help_panel=TRACKING)]
Experiment = Annotated[
    str | None,
    Option(
        metavar="NAME", envvar="TRASO_EXPERIMENT", help="By default the pipe's, else traso.", rich_help_panel=TRACKING
    ),
]
Tag = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Can be repeated.", rich_help_panel=TRACKING)]
Json = Annotated[bool, Option("--json", help="One line of JSON, even on a terminal.", rich_help_panel=OUTPUT)]
Quiet = Annotated[bool, Option("--quiet", help="No progress; only warnings.", rich_help_panel=OUTPUT)]

Eps = Annotated[
    list[str] | None,
    Option(
        metavar="SIZES", help="Budgets, such as 8/255 or 2/255,4/255. By default the model's.", rich_help_panel=ATTACKS
    ),
]
OneEps = Annotated[float | None, number_option("The budget. By default the model's, else 8/255.", ATTACKS)]
Norm = Annotated[str | None, Option(help="linf or l2.", rich_help_panel=ATTACKS)]
Steps = Annotated[int | None, Option(help="Steps of an iterative attack.", rich_help_panel=ATTACKS)]
StepSize = Annotated[float | None, number_option("Of BIM and PGD. By default ε/4.", ATTACKS)]
Restarts = Annotated[int | None, Option(help="Random starts of PGD and APGD.", rich_help_panel=ATTACKS)]
Param = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Any other setting. Can be repeated.", rich_help_panel=ATTACKS)
]
SEARCH = "Search"
Engine = Annotated[str, Option(help="The genetic algorithm's library: pymoo or geatpy.", rich_help_panel=SEARCH)]
FitnessWeights = Annotated[
    str | None, Option(metavar="A,B", help="Of the loss under attack, and of the clean loss.", rich_help_panel=SEARCH)
]
EpsFloor = Annotated[float | None, number_option("The least ε to try, as a multiple of the budget.", SEARCH)]
Suite = Annotated[str | None, Option(help="paper-training or paper-detection.", rich_help_panel=ATTACKS)]
Quantize = Annotated[
    bool, Option("--quantize", help="Keep examples to what an 8-bit file can carry.", rich_help_panel=ATTACKS)
]
