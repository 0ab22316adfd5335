"""A step of PGD-AT on ResNet-18, beside a plain float32 loop on torchattacks.

python -m benchmarks.training_step --data SOURCE [--device cuda]
"""

from functools import partial

import typer
from torch import nn

from benchmarks.measuring import for_peer, print_header, print_row, timed, times
from benchmarks.plain import Step, plain_step
from traso.data.images import Images
from traso.data.sources import read_dataset
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.search.strategy import Strategy
from traso.training.fresh import fresh_model
from traso.training.learner import Learner
from traso.training.methods import make_recipe
from traso.training.pace import Pace
from traso.training.validation import training_images

RECIPE = make_recipe("pgd-at")
_WARM_UP = {"cpu": 2, "cuda": 5}


def own_step(model: nn.Module, images: Images, options: RuntimeOptions) -> Step:
    runtime = Runtime(model, images, options)
    learner = Learner(runtime, RECIPE)
    runtime.expect(0, RECIPE.batch_size)
    return keeping_freed_memory()(partial(learner.step, Pace(1), strategy=Strategy.standard(RECIPE.budget)))


def main(data: str = "cifar10", arch: str = "resnet18", device: str = "cpu", steps: int = 4) -> None:
    dataset = read_dataset(data)
    model, _ = fresh_model(arch, dataset, None, seed=0)
    images = training_images(model, dataset)[0]
    blocks = images[: steps * RECIPE.batch_size].blocks(RECIPE.batch_size)
    batches = [(block.read(device), block.labels.to(device)) for block in blocks]

    def seconds(step: Step) -> float:
        for _ in range(_WARM_UP[device]):
            float(step(*batches[0]))
        return timed(lambda: float([step(*batch) for batch in batches][-1]))[1] / steps

    peer = seconds(plain_step(for_peer(model).to(device), RECIPE, Strategy.standard(RECIPE.budget), device))
    print_header(f"A PGD-AT step, {arch}, {device}", "torchattacks", "traso", "Faster")
    for name, options in (
        ("a short run", RuntimeOptions(device)),
        ("a long run, which compiles", RuntimeOptions(device, compile=True)),
        ("a short run in float32", RuntimeOptions(device, "float32")),
    ):
        print_row([name, *times(peer, seconds(own_step(model, images, options)))])


if __name__ == "__main__":
    typer.run(main)
