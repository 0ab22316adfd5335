"""Time every step, and print the tables of docs/benchmarks.md.

python -m benchmarks FOLDER --fashion-mnist SOURCE --cifar10 SOURCE --imagenet DIR [--plain M.h5 --robust M.h5]

FOLDER keeps the models and each race's result, so a run that is stopped goes on. `--only` takes parts of the run, and
`--case` and `--again` patterns of the cases to race and of the races to repeat.
"""

import json
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import attacks, commands, detect_speed, scale, search, training_step
from benchmarks.cases import Case, cases
from benchmarks.measuring import print_header, print_row, times
from benchmarks.races import Result, matrix_rate, races
from traso.errors import check_choice

# It takes a quarter of an hour or more, most of it its peer's.
_ONLY_BY_NAME = ("search",)


def all_races(every: Sequence[Case], folder: Path, again: str | None) -> None:
    rates = ", ".join(f"{matrix_rate(dtype) / 1e9:.0f} in {dtype}" for dtype in (torch.float32, torch.bfloat16))
    print(f"\nThe matrix rate, in GFLOP/s: {rates.replace('torch.', '')}. Passes are forward + backward, an image.")
    print_header(
        "Work",
        "Case",
        "Peer",
        "Its time",
        "traso's",
        "Faster",
        "Its passes",
        "traso's",
        "Of the matrix rate",
        "Its result",
        "traso's",
    )
    found: dict[tuple[str, str], dict[str, Result]] = {}
    for case in every:
        for kind, name, race in races(case):
            path = folder / ("races-same-allocator" if case.same_allocator else "races") / f"{case.name} {name}.json"
            if not path.exists() or (again and re.search(again, f"{case.name} {kind} {name}")):
                result = race()
                path.parent.mkdir(exist_ok=True)
                path.write_text(json.dumps(asdict(result)))
            own = found.setdefault((kind, name), {})[case.name] = Result(**json.loads(path.read_text()))
            passes = ["{:.1f} + {:.1f}".format(*each) for each in (own.peer_passes, own.passes)]
            speed = times(own.peer_seconds, own.seconds)
            print_row([name, case.name, own.peer, *speed, *passes, f"{own.share:.0%}", own.peer_result, own.result])
    _summarise(found, [case.name for case in every])


def _summarise(found: dict[tuple[str, str], dict[str, Result]], names: Sequence[str]) -> None:
    def mean(results: Sequence[Result]) -> str:
        return f"**{statistics.geometric_mean(each.peer_seconds / each.seconds for each in results):.2f}×**"

    print_header("Faster (of the matrix rate)", *names, "Geometric mean")
    for (_, name), own in sorted(found.items(), key=lambda entry: entry[0][0] == "detector"):
        cells = [f"{r.peer_seconds / r.seconds:.1f}× ({r.share:.0%})" if (r := own.get(case)) else "" for case in names]
        print_row([f"`{name}`", *cells, mean(list(own.values()))])
    for label, kinds in (("attacks and training", ("attack", "training")), ("detectors", ("detector",))):
        rows = [own for (kind, _), own in found.items() if kind in kinds]
        cells = [mean([own[case] for own in rows if case in own]) for case in names]
        print_row([label, *cells, mean([result for own in rows for result in own.values()])])


def main(
    folder: Path,
    imagenet: Annotated[str, typer.Option(help="Folders named by WordNet id.")],
    fashion_mnist: str = "fashion-mnist",
    cifar10: str = "cifar10",
    plain: Path | None = None,
    robust: Path | None = None,
    resnet32: Path | None = None,
    only: str | None = None,
    again: str | None = None,
    case: str = "",
    same_allocator: bool = False,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    every = cases(folder, fashion_mnist, cifar10, imagenet)
    raced = [replace(each, same_allocator=same_allocator) for each in every if re.search(case, each.name)]
    parts: dict[str, Callable[[], object]] = {
        "races": partial(all_races, raced, folder, again),
        "start-up": partial(commands.start_up, every[1]),
        "steps": lambda: [commands.steps(every[1], 10_000), commands.steps(every[3], 100)],
        "scale": partial(scale.main, cifar10),
    }
    if resnet32:
        parts["detect"] = partial(detect_speed.main, resnet32, cifar10)
    if plain and robust:
        parts["attacks"] = partial(attacks.main, plain, robust, cifar10)
    parts["training-step"] = partial(training_step.main, cifar10)
    if plain and robust:
        parts["files"] = partial(commands.share_of_files, plain, cifar10)
        parts["search"] = partial(search.main, robust, cifar10)
    for name in only.split(",") if only else [name for name in parts if name not in _ONLY_BY_NAME]:
        parts[check_choice(name, parts, "part")]()


if __name__ == "__main__":
    typer.run(main)
