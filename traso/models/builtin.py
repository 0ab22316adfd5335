"""The architectures that traso knows by name. Each takes `num_classes` and `in_chans`."""

from collections.abc import Callable
from functools import partial

from torch import nn

from traso.models.densenet import densenet_bc
from traso.models.pooling import QuadrantPool
from traso.models.resnets import BasicBlock, PreActBlock, ResNet, conv3x3


def small_cnn(*, num_classes: int = 10, in_chans: int = 3) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width_in, width, stride in ((in_chans, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [conv3x3(width_in, width, stride), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    head = [nn.Flatten(), nn.Linear(64 * 4, 128), nn.ReLU(inplace=True), nn.Linear(128, num_classes)]
    return nn.Sequential(*layers, QuadrantPool(), *head)


def _narrow_resnet(depth: int) -> Callable[..., nn.Module]:
    return partial(ResNet, partial(BasicBlock, project=False), (16, 32, 64), (depth - 2) // 6, stem=16)


def _wide_resnet(depth: int, factor: int) -> Callable[..., nn.Module]:
    widths = (16 * factor, 32 * factor, 64 * factor)
    return partial(ResNet, PreActBlock, widths, (depth - 4) // 6, stem=16, pre_activation=True)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "small-cnn": small_cnn,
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
