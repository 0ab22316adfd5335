"""Robust models for the ensemble's benchmark. Each is trained once, and kept in a folder.

python -m benchmarks.subjects FOLDER --cifar10 SOURCE --cifar100 SOURCE --fashion-mnist SOURCE
"""

from dataclasses import dataclass
from pathlib import Path

import typer
from safetensors.torch import load_file, save_file

from traso.data.images import Images
from traso.data.sources import read_dataset
from traso.models.classifier import Classifier
from traso.models.pairing import images_for
from traso.threats import L2, Linf, Threat
from traso.training.fresh import fresh_model
from traso.training.loop import Training
from traso.training.methods import make_recipe
from traso.training.validation import training_images


@dataclass(frozen=True)
class Subject:
    data: str
    architecture: str
    budget: Threat
    epochs: int

    def load(self, source: str, folder: Path) -> tuple[Classifier, Images]:
        """The trained model and its test images."""
        dataset = read_dataset(source)
        model, _ = fresh_model(self.architecture, dataset, None, seed=0)
        path = folder / f"{self.data}-{self.architecture}.safetensors"
        if not path.exists():
            recipe = make_recipe("pgd-at", budget=self.budget, epochs=self.epochs, schedule="one-cycle")
            training = Training(model, *training_images(model, dataset), recipe)
            for figures in training:
                print(self.data, figures, flush=True)
            folder.mkdir(parents=True, exist_ok=True)
            save_file(training.checkpoints["sum"].weights, path)
        model.load_state_dict(load_file(path))
        return model, images_for(model, dataset)


SUBJECTS = (
    Subject("fashion-mnist", "small-cnn", Linf(0.1), epochs=4),
    Subject("cifar100", "resnet20", Linf(4 / 255), epochs=16),
    Subject("cifar10", "resnet20", L2(0.5), epochs=2),
)


def main(
    folder: Path, cifar10: str = "cifar10", cifar100: str = "cifar100", fashion_mnist: str = "fashion-mnist"
) -> None:
    sources = {"cifar10": cifar10, "cifar100": cifar100, "fashion-mnist": fashion_mnist}
    for subject in SUBJECTS:
        subject.load(sources[subject.data], folder)


if __name__ == "__main__":
    typer.run(main)
