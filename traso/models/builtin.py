"""The architectures that traso knows by name. Each takes `num_classes` and `in_chans`."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from traso.models.pooling import QuadrantPool
from traso.models.resnets import BasicBlock, PreActBlock, ResNet, conv3x3


def _norm_relu(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


class DenseLayer(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.Sequential(
            *_norm_relu(width),
            nn.Conv2d(width, 4 * growth, 1, bias=False),
            *_norm_relu(4 * growth),
            conv3x3(4 * growth, growth),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(x)], 1)


def densenet_bc(depth: int, growth: int, *, num_classes: int = 10, in_chans: int = 3) -> nn.Sequential:
    """DenseNet-BC for small images (Huang et al., 2017)."""
    width = 2 * growth
    layers: list[nn.Module] = [conv3x3(in_chans, width)]
    for block in range(3):
        if block:
            layers += [*_norm_relu(width), nn.Conv2d(width, width // 2, 1, bias=False), nn.AvgPool2d(2)]
            width //= 2
        for _ in range((depth - 4) // 6):
            layers.append(DenseLayer(width, growth))
            width += growth
    head = [*_norm_relu(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)]
    return nn.Sequential(*layers, *head)


def small_cnn(*, num_classes: int = 10, in_chans: int = 3) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width_in, width, stride in ((in_chans, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [conv3x3(width_in, width, stride), *_norm_relu(width)]
    head = [nn.Flatten(), nn.Linear(64 * 4, 128), nn.ReLU(inplace=True), nn.Linear(128, num_classes)]
    return nn.Sequential(*layers, QuadrantPool(), *head)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def shallow_cnn(widths: Sequence[int], *, num_classes: int = 10, in_chans: int = 3) -> nn.Sequential:
    """A network that does its work in a few wide layers on small maps, where a processor is fastest."""

    def layer(convolution: nn.Conv2d) -> list[nn.Module]:
        return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.SiLU()]

    layers = layer(nn.Conv2d(in_chans, widths[0], 4, 2, 1, bias=False))
    for width_in, width in pairwise(widths):
        layers += [*layer(conv3x3(width_in, width, 2)), Residual(*layer(conv3x3(width, width)))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], num_classes))


def _narrow_resnet(depth: int) -> Callable[..., nn.Module]:
    return partial(ResNet, partial(BasicBlock, project=False), (16, 32, 64), (depth - 2) // 6, stem=16)


def _wide_resnet(depth: int, factor: int) -> Callable[..., nn.Module]:
    widths = (16 * factor, 32 * factor, 64 * factor)
    return partial(ResNet, PreActBlock, widths, (depth - 4) // 6, stem=16, pre_activation=True)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": small_cnn,
    "shallow-32": partial(shallow_cnn, (32, 64, 128)),
    "shallow-64": partial(shallow_cnn, (64, 128, 256)),
    "resnet18": partial(ResNet, BasicBlock, (64, 128, 256, 512), 2, stem=64),
    "preactresnet18": partial(ResNet, PreActBlock, (64, 128, 256, 512), 2, stem=64, pre_activation=True),
    "resnet20": _narrow_resnet(20),
    "resnet32": _narrow_resnet(32),
    "wrn-16-4": _wide_resnet(16, 4),
    "wrn-28-10": _wide_resnet(28, 10),
    "wrn-34-10": _wide_resnet(34, 10),
    "densenet-bc-40": partial(densenet_bc, 40, 12),
    "densenet-bc-100": partial(densenet_bc, 100, 12),
}
