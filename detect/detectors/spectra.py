"""What the fused detector measures of the pixels: the power of small blocks, in bands.

Sensor noise is white, and a perturbation is not. That shows best where the picture itself is flat.
"""

import torch
from scipy.fft import dct
from scipy.linalg import eigh
from torch import Tensor
from torch.nn import functional as F

_BLOCK, _SCALES = 4, 2
_SMALL, _LARGE = 64**2, 192**2  # pixels. A larger image has blocks to spare
ROUNDING_POWER = 0.1  # the power, in squared levels, that rounding to 8 bits leaves in any file
_MATCHED_BANDS, _SHRINKAGE = 9, 0.05


def cosine_spectrum(images: Tensor) -> Tensor:
    """Measure the bands of the DCT, in brightness and in colour, at full and at half size."""
    planes, signals = torch.einsum("pc,nchw->nphw", _cosines(images.shape[1]).to(images), 255 * images), []
    for scale in range(_SCALES):
        signals.append(_summary(_cosine_powers(_padded(planes)), ROUNDING_POWER / 4**scale))
        planes = F.avg_pool2d(_padded(planes), 2)
    return torch.cat(signals, 1)


def matched_spectrum(images: Tensor, filters: Tensor) -> Tensor:
    """Measure the bands of `fit_filters`. Those at the start, which say most, are the narrowest."""
    powers = F.conv2d(_padded(255 * images - 128), filters.to(images), stride=_even_stride(images)).flatten(2).square()
    bands = (torch.linspace(0, 1, len(filters) + 1)[:-1] ** (2 / 3) * _MATCHED_BANDS).long()
    return _summary((_means(bands).to(powers) @ powers)[:, None], ROUNDING_POWER)


def fit_filters(clean: Tensor, perturbations: Tensor) -> Tensor:
    """Find filters from the one that passes most of the perturbations, against the clean images, to the least.

    A model's gradients bear the marks of its first layer: its colours, its frequencies and its stride.
    """
    side = 2 * _BLOCK if min(clean.shape[2:]) >= 4 * _BLOCK else _BLOCK
    wanted, usual = block_covariance(perturbations, side, ROUNDING_POWER), block_covariance(clean, side, 1)
    usual += (_SHRINKAGE * usual.diagonal().mean() + 1e-9) * torch.eye(len(usual))
    axes = torch.from_numpy(eigh(wanted.numpy(), usual.numpy())[1]).T.flip(0)
    # The last few would only measure each channel's mean.
    filters = axes[: -clean.shape[1]].reshape(-1, clean.shape[1], side, side)
    return F.normalize((filters - filters.mean((2, 3), keepdim=True)).flatten(1)).view_as(filters).float()


def block_covariance(images: Tensor, side: int, floor: float) -> Tensor:
    """The covariance of blocks that are scaled to the same power, so that edges do not drown the flat parts."""
    blocks = F.unfold(_padded(255 * images.cpu()), side, stride=_even_stride(images)).mT.reshape(-1, side**2)
    blocks = (blocks - blocks.mean(1, keepdim=True)).view(-1, images.shape[1] * side**2)
    blocks /= (blocks.square().mean(1, keepdim=True) + floor).sqrt()
    return (blocks.T @ blocks).double() / len(blocks)


def _cosine_powers(planes: Tensor) -> Tensor:
    count, channels = planes.shape[:2]
    basis = torch.kron(_cosines(_BLOCK), _cosines(_BLOCK)).to(planes).view(-1, 1, _BLOCK, _BLOCK)
    # An odd stride meets a codec's grid in every phase, so a crop changes little. Small images need more blocks.
    powers = F.conv2d(planes.flatten(0, 1)[:, None], basis, stride=by_size(planes, 2, 3, 5)).square()
    # A band has both orientations. The first is the block's mean.
    places = torch.arange(_BLOCK**2).view(_BLOCK, _BLOCK)
    means = _means(torch.minimum(places, places.T).flatten())[1:].to(powers)
    powers = means @ powers.reshape(count, channels, _BLOCK**2, -1)
    return powers if channels == 1 else torch.stack([powers[:, 0], powers[:, 1:].mean(1)], 1)


def _summary(powers: Tensor, floor: float) -> Tensor:
    """Sum up powers of shape (images, planes, bands, blocks): all over, where it is flat, and at the extremes."""
    totals = powers.mean(2)
    levels = (totals + floor).log()
    flatness = (-2 * (totals[:, :1] + 1).log()).softmax(2)
    where_flat = (powers * flatness[:, :, None]).sum(3)
    centred = levels - levels.mean(2, keepdim=True)
    signals = [(powers + floor).log().mean(3), (where_flat + floor).log(), (-levels).logsumexp(2), levels.logsumexp(2)]
    signals.append(centred @ centred.mT / levels.shape[2])
    return torch.cat([signal.flatten(1) for signal in signals], 1).cpu().double()


def _means(bands: Tensor) -> Tensor:
    """The matrix that averages the filters of each band."""
    return F.normalize((bands.unique()[:, None] == bands).float(), p=1)


def _even_stride(images: Tensor) -> int:
    """One that keeps in step with a model's own."""
    return by_size(images, 2, 4, 8)


def by_size[T](images: Tensor, small: T, middling: T, large: T) -> T:
    """Choose by the images' size: up to 64×64 pixels, up to 192×192, or more."""
    pixels = images.shape[2] * images.shape[3]
    return small if pixels <= _SMALL else middling if pixels <= _LARGE else large


def _padded(planes: Tensor) -> Tensor:
    below, right = (max(0, _BLOCK - side) for side in planes.shape[2:])
    return F.pad(planes, (0, right, 0, below), mode="replicate") if below or right else planes


def _cosines(size: int) -> Tensor:
    """The rows of the DCT. Across channels, the first is the brightness."""
    return torch.from_numpy(dct(torch.eye(size).numpy(), axis=0, norm="ortho")).contiguous()
