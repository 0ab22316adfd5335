"""Random shifts and flips of a whole batch, on its device."""

import torch
from torch import Tensor
from torch.nn import functional as F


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
