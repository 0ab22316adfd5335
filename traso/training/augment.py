"""Random shifts and flips of a whole batch, on its device, and whether the data allows flips."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.data.images import Images

# The sample that is mirrored: its most images and pixel values, and the side to which it is shrunk.
_MOST_IMAGES, _MOST_VALUES, _SIDE = 1000, 1 << 25, 16
# Standard errors in McNemar's test. Chance goes so far in three data sets of 100,000.
_CLEARLY = 4


def augment(images: Tensor, generator: torch.Generator, *, flips: bool) -> Tensor:
    """Pad with an eighth of the shorter side, which is four pixels of 32, and crop back at random."""
    count, _, height, width = images.shape
    pad, device = min(height, width) // 8, images.device
    top, left = torch.randint(2 * pad + 1, (2, count, 1), generator=generator, device=generator.device).to(device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if flips:
        mirrored = torch.rand(count, 1, generator=generator, device=generator.device).to(device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, (pad, pad, pad, pad))
    return padded.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


def mirroring_keeps_classes(images: Images) -> bool:
    """Whether a mirrored image is about as often nearest to another of its class. A digit or an arrow is not."""
    sample = images.sample(min(_MOST_IMAGES, _MOST_VALUES // math.prod(images.shape)), seed=0)
    height, width = (min(side, _SIDE) for side in images.shape[1:])
    small = torch.cat([F.adaptive_avg_pool2d(block.read(), (height, width)) for block in sample.blocks(64)])
    # An image is not compared with itself or its copies, which only the unmirrored one would match.
    same = sample.keys[:, None] == sample.keys

    def hits(queries: Tensor) -> Tensor:
        distances = torch.cdist(queries.flatten(1), small.flatten(1)).masked_fill(same, torch.inf)
        return sample.labels[distances.argmin(1)] == sample.labels

    plain, mirrored = hits(small), hits(small.flip(3))
    lost, gained = int((plain & ~mirrored).sum()), int((mirrored & ~plain).sum())
    return lost - gained <= _CLEARLY * math.sqrt(lost + gained)
