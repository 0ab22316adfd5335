"""Adaptive average pooling that also runs on MPS, which refuses an output size that does not divide the input's."""

from torch import Tensor, fx, nn
from torch.nn import functional as F


def pool_to_cells(maps: Tensor, rows: int, columns: int) -> Tensor:
    """`adaptive_avg_pool2d` of NCHW maps, to one or two rows and columns."""
    if not maps.is_mps:
        return F.adaptive_avg_pool2d(maps, (rows, columns))
    height, width = max(maps.shape[2], rows), max(maps.shape[3], columns)
    # The halves of an odd side share its middle.
    window = [(height + rows - 1) // rows, (width + columns - 1) // columns]
    return F.avg_pool2d(maps.expand(-1, -1, height, width), window, [height // rows, width // columns])


# Tracing cannot follow the branch, and BatchNorm is folded only in a model that can be traced.
fx.wrap("pool_to_cells")


class QuadrantPool(nn.Module):
    """`nn.AdaptiveAvgPool2d(2)`."""

    def forward(self, x: Tensor) -> Tensor:
        return pool_to_cells(x, 2, 2)
