"""Models and images, small and large, for timing every step."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import traso
from benchmarks.measuring import for_peer, run_command
from traso.data.images import Images
from traso.data.sources import read_dataset
from traso.models.pairing import images_for
from traso.threats import Linf, Threat


def lenet(num_classes: int = 10) -> nn.Module:
    stages = [(nn.Conv2d(before, after, 5), nn.ReLU(), nn.MaxPool2d(2)) for before, after in ((1, 8), (8, 16))]
    head = [nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, num_classes)]
    return nn.Sequential(*stages[0], *stages[1], *head)


@dataclass(frozen=True)
class Case:
    name: str
    spec: str
    data: str
    count: int  # images to attack
    batch: int  # to train on; 0 for none
    budget: Threat
    folder: Path
    trained_on: int = 0  # images of one clean epoch, for a model that has no published weights
    same_allocator: bool = False  # whether the peer too gets traso's setting of the memory allocator

    @cached_property
    def artifact(self) -> Path:
        path = self.folder / f"{self.spec.rpartition(':')[2]}.h5"
        common = ["--out", path, "--store", self.folder / "store", "--no-track", "--quiet"]
        recipe = ["--method", "standard", "--epochs", 1, "--limit", self.trained_on, "--batch-size", 64, "--lr", 0.05]
        if not path.exists() and self.trained_on:
            run_command("train", "--arch", self.spec, "--data", self.data, "--eps", self.budget.eps, *recipe, *common)
        elif not path.exists():
            run_command("import-model", self.spec, *common)
        return path

    @cached_property
    def model(self) -> nn.Module:
        return traso.load_model(self.artifact)

    @cached_property
    def test_images(self) -> Images:
        return images_for(traso.load_model(self.artifact), read_dataset(self.data))

    def tensors(self, count: int) -> tuple[Tensor, Tensor]:
        images = self.test_images.sample(count, seed=1)
        return images.read(), images.labels

    @cached_property
    def operations(self) -> int:
        """Of one image's forward pass, in convolutions and matrix products."""
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            for_peer(self.model)(self.tensors(1)[0])
        return counter.get_total_flops()


def cases(folder: Path, fashion_mnist: str, cifar10: str, imagenet: str) -> list[Case]:
    grey, usual, small = Linf(0.05), Linf(2 / 255), Linf(0.25 / 255)
    tiny, vit = f"{__file__}:lenet", "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    return [
        Case("LeNet, 1", tiny, fashion_mnist, 1, 0, grey, folder, 60_000),
        Case("LeNet, 10,000", tiny, fashion_mnist, 10_000, 128, grey, folder, 60_000),
        Case("DenseNet, 128", "densenet-bc-40", cifar10, 128, 64, usual, folder, 10_000),
        Case("ViT, 16", vit, imagenet, 16, 16, small, folder),
        Case("ConvNeXt, 1", "timm:convnext_tiny.fb_in1k", imagenet, 1, 0, small, folder),
        Case("ConvNeXt, 8", "timm:convnext_tiny.fb_in1k", imagenet, 8, 8, small, folder),
    ]
