"""Residual networks for small images. Layers have their customary names, so that common checkpoints load."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn import functional as F

Block = Callable[[int, int, int], nn.Module]


def conv3x3(width_in: int, width: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)


class PaddedShortcut(nn.Module):
    """The shortcut without parameters of He et al. (2016): skip pixels, and add channels of zeros."""

    def __init__(self, added: int, stride: int) -> None:
        super().__init__()
        self.padding, self.stride = (0, 0, 0, 0, added // 2, added // 2), stride

    def forward(self, x: Tensor) -> Tensor:
        # Unlike a slice, pooling keeps its gradient channels-last.
        return F.pad(F.avg_pool2d(x, 1, self.stride), self.padding)


class BasicBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int, *, project: bool = True) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv3x3(width_in, width, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv3x3(width, width), nn.BatchNorm2d(width)
        self.shortcut: nn.Module = nn.Identity()
        if width_in != width and project:
            self.shortcut = nn.Sequential(nn.Conv2d(width_in, width, 1, stride, bias=False), nn.BatchNorm2d(width))
        elif width_in != width:
            self.shortcut = PaddedShortcut(width - width_in, stride)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(inner)) + self.shortcut(x)).relu_()


class PreActBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(width_in), conv3x3(width_in, width, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), conv3x3(width, width)
        same = width_in == width and stride == 1
        self.shortcut = None if same else nn.Sequential(nn.Conv2d(width_in, width, 1, stride, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu_()
        inner = self.conv2(self.bn2(self.conv1(active)).relu_())
        return inner + (x if self.shortcut is None else self.shortcut(active))


class ResNet(nn.Module):
    def __init__(
        self,
        block: Block,
        widths: Sequence[int],
        blocks: int,
        *,
        stem: int,
        pre_activation: bool = False,
        num_classes: int = 10,
        in_chans: int = 3,
    ) -> None:
        super().__init__()
        self.pre_activation = pre_activation
        self.conv1 = conv3x3(in_chans, stem)
        if not pre_activation:
            self.bn1 = nn.BatchNorm2d(stem)
        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        for name, width_in, width in zip(self.stages, (stem, *widths), widths, strict=False):
            first = block(width_in, width, 1 if name == "layer1" else 2)
            self.add_module(name, nn.Sequential(first, *(block(width, width, 1) for _ in range(blocks - 1))))
        if pre_activation:
            self.bn = nn.BatchNorm2d(widths[-1])
        self.linear = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv1(x) if self.pre_activation else self.bn1(self.conv1(x)).relu_()
        for name in self.stages:
            x = getattr(self, name)(x)
        if self.pre_activation:
            x = self.bn(x).relu_()
        return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
