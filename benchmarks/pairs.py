"""The pairs of model and budget on which the ensemble meets AutoAttack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from benchmarks.measuring import load, run_command
from benchmarks.subjects import SUBJECTS
from traso.threats import L2, STANDARD, Linf, Threat

# A model and its first so many test images and labels.
Loader = Callable[[int], tuple[nn.Module, Tensor, Tensor]]


@dataclass(frozen=True)
class Pair:
    model: str
    budget: Threat
    count: int
    loader: Loader
    held_out: bool = False  # chosen before the ensemble was designed, and first run after
    floor: int = 0  # so many of the images are proven to be robust

    @property
    def name(self) -> str:
        return f"{self.model} {self.budget.key} {self.count}"

    def load(self) -> tuple[nn.Module, Tensor, Tensor]:
        return self.loader(self.count)


def pairs(folder: Path, zoo: Path, robust: Path, sources: dict[str, str]) -> list[Pair]:
    """`sources` names the data: cifar10, cifar100, fashion-mnist and imagenet."""

    def imported(name: str, data: str | Path, *how: object) -> Loader:
        def loader(count: int) -> tuple[nn.Module, Tensor, Tensor]:
            if not (path := folder / f"{name}.h5").exists():
                run_command("import-model", *how, "--out", path, "--store", folder / "store", "--no-track", "--quiet")
            return load(path, str(data), count)

        return loader

    def published(name: str, builder: str, data: str | Path = zoo / "mnist_test.npz") -> Callable[..., Pair]:
        loader = imported(name, data, f"{zoo}/nets.py:{builder}", "--weights", zoo / f"{name}.safetensors")
        return partial(Pair, name, loader=loader)

    def trained(number: int, count: int, *, held_out: bool) -> Pair:
        subject = SUBJECTS[number]

        def loader(count: int) -> tuple[nn.Module, Tensor, Tensor]:
            model, images = subject.load(sources[subject.data], folder)
            return model, images[:count].read(), images.labels[:count]

        return Pair(f"{subject.data}-{subject.architecture}", subject.budget, count, loader, held_out)

    def of_timm(name: str, weights: str) -> Callable[..., Pair]:
        return partial(Pair, name, loader=imported(name, sources["imagenet"], f"timm:{name}.{weights}"))

    fast_fgsm, trades = published("mnist_fast_fgsm", "small28"), published("mnist_trades", "four_convs")
    return [
        fast_fgsm(Linf(0.3), 500),
        fast_fgsm(L2(2), 500),
        trades(L2(2), 100),
        published("mnist_cnn_a_adv", "small28", zoo / "sdp200_mnist.npz")(Linf(0.3), 200, floor=152),
        published("mnist_binary_cnn", "binary_cnn")(Linf(0.3), 100),
        published("mnist_plain", "four_convs")(Linf(0.1), 100),
        published("mnist_ddn_l2", "four_convs")(L2(2), 100),
        trades(Linf(0.3), 500),
        published("cifar_dverge3", "dverge", sources["cifar10"])(Linf(0.01), 40),
        trained(0, 500, held_out=False),
        Pair("robust", STANDARD, 200, partial(load, robust, sources["cifar10"])),
        of_timm("resnet18", "a1_in1k")(Linf(0.25 / 255), 10),
        published("mnist_mmr_univ", "small28")(Linf(0.1), 500, held_out=True),
        published("mnist_kw_01", "small28")(L2(1.5), 500, held_out=True),
        published("mnist_colt_01", "colt28")(Linf(0.15), 500, held_out=True),
        published("cifar_cnn_a_adv", "small32_sdp", zoo / "sdp200_cifar.npz")(
            Linf(2 / 255), 200, held_out=True, floor=97
        ),
        trained(1, 500, held_out=True),
        trained(2, 150, held_out=True),
        of_timm("vit_tiny_patch16_224", "augreg_in21k_ft_in1k")(Linf(0.25 / 255), 10, held_out=True),
    ]
