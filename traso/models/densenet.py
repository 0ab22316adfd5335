"""DenseNet-BC for small images (Huang et al., 2017)."""

import torch
from torch import Tensor, nn


def _norm_relu(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


class DenseLayer(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.grow = nn.Sequential(
            *_norm_relu(width),
            nn.Conv2d(width, 4 * growth, 1, bias=False),
            *_norm_relu(4 * growth),
            nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.grow(x)], 1)


def densenet_bc(depth: int, growth: int, *, num_classes: int = 10, in_chans: int = 3) -> nn.Sequential:
    width = 2 * growth
    layers: list[nn.Module] = [nn.Conv2d(in_chans, width, 3, padding=1, bias=False)]
    for block in range(3):
        if block:
            layers += [*_norm_relu(width), nn.Conv2d(width, width // 2, 1, bias=False), nn.AvgPool2d(2)]
            width //= 2
        for _ in range((depth - 4) // 6):
            layers.append(DenseLayer(width, growth))
            width += growth
    head = [*_norm_relu(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)]
    return nn.Sequential(*layers, *head)
