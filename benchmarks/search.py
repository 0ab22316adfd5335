"""One search at the paper's size, beside the algorithm as it is printed.

python -m benchmarks.search MODEL.h5 --data SOURCE
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchattacks
import typer
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.measuring import for_peer, print_header, print_row, timed
from traso.data.images import Images
from traso.data.sources import read_dataset
from traso.runtime import Runtime, RuntimeOptions
from traso.runtime.allocator import keeping_freed_memory
from traso.runtime.training import TrainingRuntime
from traso.search.fitness import Fitness
from traso.search.optimize import optimize_strategy
from traso.search.rules import PAPER, SINGLE, Rules, SearchSize
from traso.search.strategy import Search, Strategy
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.model import read_model
from traso.threats import STANDARD
from traso.training.validation import training_images

_PRINTED_EVALUATIONS, _SAMPLE, _LR = 1800, 8, 0.1


def printed_fitness(model: nn.Module, images: Tensor, labels: Tensor, strategy: Strategy) -> float:
    stepped = for_peer(model)
    examples = torchattacks.PGD(stepped, strategy.eps, strategy.step_size, strategy.steps)(images, labels)
    F.cross_entropy(stepped.train()(examples), labels).backward()
    torch.optim.SGD(stepped.parameters(), _LR).step()
    attacked = torchattacks.PGD(stepped.eval(), 8 / 255, 2 / 255, 10)(images, labels)
    with torch.no_grad():
        return -2 * sum(float(F.cross_entropy(stepped(pixels), labels)) for pixels in (attacked, images))


@keeping_freed_memory()
def search(model: nn.Module, probe: Images, rules: Rules, options: RuntimeOptions, seed: int) -> Search:
    runtime = Runtime(model, probe, options)
    fitness = Fitness(runtime, TrainingRuntime(runtime).trainable(), probe, STANDARD, _LR, rules, seed)
    return optimize_strategy(fitness, SearchSize())


def main(model: Path, data: str = "cifar10", device: str = "cpu", precision: str = "auto", seed: int = 0) -> None:
    classifier, options = read_model(Artifact.open(model)), RuntimeOptions(device, precision)
    probe = training_images(classifier, read_dataset(data))[0].sample(SearchSize().probe_size, seed)
    ours = {
        name: timed(partial(search, classifier, probe, rules, options, seed))
        for name, rules in (("--preset paper", PAPER), ("default", SINGLE))
    }
    # The printed algorithm would meet the strategies that the full search met, so the sample is of those.
    met = ours["--preset paper"][0].population.reshape(-1, 3)
    sample = met[np.argsort(met[:, 2])][len(met) // (2 * _SAMPLE) :: len(met) // _SAMPLE][:_SAMPLE]
    score = partial(printed_fitness, classifier.to(device), probe.read(device), probe.labels.to(device))
    score(Strategy.of(sample[0]))
    peer = timed(lambda: [score(Strategy.of(genes)) for genes in sample])[1] * _PRINTED_EVALUATIONS / _SAMPLE
    print_header("Search", "Evaluations", "Time", "Faster", "Fitness", "Noise", "Strategy")
    print_row(["as printed", _PRINTED_EVALUATIONS, f"{peer:.0f} s", "", "", "", ""])
    for name, (found, seconds) in ours.items():
        speed = [f"{seconds:.0f} s", f"**{peer / seconds:.1f}×**"]
        print_row([name, found.evaluations, *speed, f"{found.best_fitness:.4f}", f"{found.noise:.4f}", found.best])


if __name__ == "__main__":
    typer.run(main)
