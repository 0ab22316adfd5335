"""A step against whatever is unusual in an image's fine detail, which undoes much of a perturbation.

A blur mostly removes the picture's own detail, and so moves a clean image's logits as far as an example's. This step
weighs each pattern by how rare it is in clean images, and its size is fixed, so that noise does not make it larger.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.detect.detectors.spectra import block_covariance, by_size

_SIDE, _SHRINKAGE = 4, 0.004
_STEP = 5 / 255  # its root mean square
# Powers, of a block and of the whole step, below which neither is stretched. Rounding would decide its direction.
_FAINT_BLOCK, _FAINT_STEP = 0.3, 0.01


def fit_whitening(clean: Tensor) -> Tensor:
    """Find filters whose outputs on clean blocks are uncorrelated and about equally strong."""
    channels = clean.shape[1]
    variances, axes = torch.linalg.eigh(block_covariance(clean, _SIDE, 1))
    # The first few would only measure each channel's mean.
    variances, axes = variances[channels:] + _SHRINKAGE, axes[:, channels:]
    filters = (axes * (variances[0] / variances).sqrt()).T.reshape(-1, channels, _SIDE, _SIDE)
    return (filters - filters.mean((2, 3), keepdim=True)).float()


def whitened_step(images: Tensor, filters: Tensor) -> Tensor:
    """Step against each block's whitened detail, with the same weight for a flat block as for a busy one."""
    filters, stride, (height, width) = filters.to(images), by_size(images, 1, 2, 4), images.shape[2:]
    edge = _SIDE - stride
    padded = F.pad(255 * images - 128, (edge, edge + -width % stride, edge, edge + -height % stride), mode="replicate")
    detail = F.conv2d(padded, filters, stride=stride)
    detail = detail * (detail.square().mean(1, keepdim=True) + _FAINT_BLOCK).rsqrt()
    step = F.conv_transpose2d(detail, filters, stride=stride)[:, :, edge : edge + height, edge : edge + width]
    scale = _STEP * (step.square().mean((1, 2, 3), keepdim=True) + _FAINT_STEP).rsqrt()
    return images.addcmul(step, scale, value=-1).clamp(0, 1)
