"""Rotations and shifts."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from traso.errors import InputError
from traso.threats.threat import LEVELS, SLACK, Threat

# On each side of zero, in Engstrom et al.'s (2019) grid.
_ANGLES, _SHIFTS = 15, 2
# The pixels by which a pose is recognised.
_TELLING = 128
_ROUNDING = 0.51 / LEVELS


@dataclass(frozen=True)
class Spatial(Threat):
    """A rotation by up to `eps` degrees and a shift by up to `shift` pixels each way, on a grid, over black."""

    shift: float = 3.0
    norm, title, standard_eps, max_eps, has_steps = "spatial", "spatial", 30.0, 180.0, False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.eps <= self.max_eps and 0 <= self.shift < math.inf):
            raise InputError("A spatial threat has up to 180 degrees, and a shift in pixels, as in spatial:30,3.")

    @classmethod
    def of(cls, sizes: list[float]) -> Self:
        if len(sizes) > 2:
            raise InputError("A spatial threat has degrees and pixels, as in spatial:30,3.")
        return cls(sizes[0], shift=sizes[1]) if len(sizes) == 2 else super().of(sizes)

    def check_fits(self, shape: tuple[int, ...]) -> None:
        if self.shift >= min(shape[1:]):
            raise InputError(f"A shift of {self.shift:g} pixels moves all of an image of {shape[1]}×{shape[2]} away.")

    @property
    def poses(self) -> Tensor:
        """A row of degrees, pixels across and pixels down for each point of the grid."""
        angles = (torch.arange(-_ANGLES, _ANGLES + 1) / _ANGLES * self.eps).unique()
        shifts = (torch.arange(-_SHIFTS, _SHIFTS + 1) / _SHIFTS * self.shift).unique()
        return torch.cartesian_prod(angles, shifts, shifts)

    def posed(self, clean: Tensor, poses: Tensor) -> Tensor:
        """Give each image its row of `poses`."""
        height, width = clean.shape[2:]
        pixels, poses = torch.arange(height * width, device=clean.device)[None], poses.to(clean.device)
        moved = _sampled(clean, poses[:, None], pixels).view_as(clean)
        return torch.where(poses.any(1).view(-1, 1, 1, 1), moved.clamp(0, 1), clean)

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        poses = self._nearest_poses(images, clean)
        is_posed = (self.posed(clean, poses) - images).abs().amax((1, 2, 3)) <= (_ROUNDING if self.quantize else SLACK)
        return poses[:, 0].abs().clamp_max(self.eps).where(is_posed, torch.inf)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.posed(clean, self._nearest_poses(images, clean))

    def sample(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        rows = torch.randint(len(poses := self.poses), (len(clean),), generator=generator, device=generator.device)
        return self.posed(clean, poses[rows.cpu()])

    def _nearest_poses(self, images: Tensor, clean: Tensor) -> Tensor:
        """Find each image's pose by the pixels in which it differs most from the clean one."""
        poses, found = self.poses.to(clean.device), clean.new_zeros(len(clean), 3)
        differences = (images - clean).abs().sum(1).flatten(1)
        for row in differences.any(1).nonzero().flatten().tolist():
            # Those that are black say little, since a border is black in many poses.
            telling = differences[row] * (images[row].sum(0).flatten() + 0.01)
            pixels = telling.topk(min(_TELLING, len(telling))).indices
            errors = _sampled(clean[row, None], poses[None], pixels[None])[0] - images[row].flatten(1)[:, None, pixels]
            errors = errors.abs().amax((0, 2))
            # On flat ground several can match there, and the whole image then decides.
            likely = poses[errors <= errors.min().clamp_min(_ROUNDING)]
            whole = (self.posed(clean[row].expand(len(some), -1, -1, -1), some) for some in likely.split(32))
            found[row] = likely[torch.cat([(own - images[row]).abs().sum((1, 2, 3)) for own in whole]).argmin()]
        return found

    @property
    def key(self) -> str:
        return f"{super().key}-{self.shift:g}"

    @property
    def size_in_words(self) -> str:
        return f"{self.eps:g}° and {self.shift:g} px"


def _sampled(clean: Tensor, poses: Tensor, pixels: Tensor) -> Tensor:
    """The values, as (images, channels, poses, pixels), that some pixels have in each of an image's poses."""
    height, width = clean.shape[2:]
    angle, across, down = (own[..., None] for own in poses.unbind(2))
    x, y = (pixels % width)[:, None] - (width - 1) / 2 - across, (pixels // width)[:, None] - (height - 1) / 2 - down
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    grid = torch.stack([(cos * x - sin * y) * (2 / width), (sin * x + cos * y) * (2 / height)], 3)
    return F.grid_sample(clean, grid, align_corners=False)
