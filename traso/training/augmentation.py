"""Random changes to training images, and which of them suit the data."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.data.images import Images
from traso.errors import InputError

# The sample that is mirrored: its most images and pixel values, and the side to which it is shrunk.
_MOST_IMAGES, _MOST_VALUES, _SIDE = 1000, 1 << 25, 16
# Standard errors in McNemar's test. Chance goes so far in three data sets of 100,000.
_CLEARLY = 4
# Pixels on the shorter side, from which an image can stand being resampled.
_PHOTOGRAPH = 48
# Epochs up to which a run needs no augmentation, and from which it needs all.
_NO_NEED, _FULL_NEED = 5, 40
_LEAST_AREA, _MOST_STRETCH = 0.6, 4 / 3
# torchvision's AutoAugment draws one policy for all that it is given.
_SHARING_A_POLICY = 8


def suitable_augmentation(shape: Sequence[int]) -> str:
    return "crop" if min(shape[1:]) >= _PHOTOGRAPH else "shift"


def strength_for(epochs: float) -> float:
    """How much augmentation a run gains from. In a short one it only slows learning."""
    return min(max((epochs - _NO_NEED) / (_FULL_NEED - _NO_NEED), 0), 1)


def random_shift(images: Tensor, generator: torch.Generator, strength: Tensor | float = 1, *, flips: bool) -> Tensor:
    """Shift by up to an eighth of the shorter side, which is four pixels of 32, times `strength`. Black fills in."""
    count, _, height, width = images.shape
    pad, device = min(height, width) // 8, images.device
    draws = torch.randint(2 * pad + 1, (2, count, 1), generator=generator, device=generator.device).to(device)
    top, left = pad + ((draws - pad).float() * strength).round().long()
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if flips:
        mirrored = torch.rand(count, 1, generator=generator, device=generator.device).to(device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    padded = F.pad(images, (pad, pad, pad, pad))
    return padded.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


def random_crop(images: Tensor, generator: torch.Generator, strength: Tensor | float = 1, *, flips: bool) -> Tensor:
    """Enlarge a random part of each image to its full size, as torchvision's RandomResizedCrop does to one image."""
    area, stretch, mirror, *place = torch.rand(5, len(images), generator=generator, device=generator.device).to(images)
    side, stretch = (_LEAST_AREA + (1 - _LEAST_AREA) * area).sqrt(), ((stretch - 0.5) * math.log(_MOST_STRETCH)).exp()
    sides = 1 - strength * (1 - torch.stack([side * stretch, side / stretch], 1).clamp_max(1))
    centres = (1 - sides) * (2 * torch.stack(place, 1) - 1)
    if flips:
        sides[:, 0] *= torch.where(mirror < 0.5, -1, 1)
    maps = torch.cat([sides.diag_embed(), centres[:, :, None]], 2)
    grid = F.affine_grid(maps, list(images.shape), align_corners=True)
    return F.grid_sample(images, grid.clamp(-1, 1), align_corners=True).clamp(0, 1)


AUGMENTATIONS = {"shift": random_shift, "crop": random_crop}


def auto_augment(images: Tensor) -> Tensor:
    """AutoAugment (Cubuk et al., 2019), with ImageNet's policy for photographs. It draws from torch's own stream."""
    from torchvision.transforms import v2

    if images.shape[1] not in (1, 3):
        raise InputError(f"AutoAugment takes grey or RGB images, and these have {images.shape[1]} channels.")
    policy = "imagenet" if min(images.shape[2:]) >= _PHOTOGRAPH else "cifar10"
    change = v2.AutoAugment(v2.AutoAugmentPolicy(policy), fill=128 if images.dtype == torch.uint8 else 0.5)
    return torch.cat([change(part) for part in images.split(_SHARING_A_POLICY)])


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
