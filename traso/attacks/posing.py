"""The search over a grid of rotations and shifts, where gradients do worse. It tries every pose of a survivor."""

from typing import cast

import torch
from torch import Tensor

from traso.attacks.task import Task
from traso.threats import Spatial, round_to_bytes


def find_poses(task: Task) -> Tensor:
    """Return a pose of each image that fools the model, or else the one that comes nearest."""
    spatial = cast(Spatial, task.budget)
    poses, best = _spread_out(spatial.poses), task.images.clone()
    margins, rows = torch.full_like(best[:, 0, 0, 0], -torch.inf), torch.arange(len(task), device=best.device)
    while len(poses) and len(rows):
        # As images leave, the rest get more poses at once, which keeps the batches full.
        count = max(1, task.runtime.batch_size // len(rows))
        some, poses = poses[:count], poses[count:]
        own = task[rows.repeat_interleave(len(some))]
        posed = spatial.posed(own.images, some.repeat(len(rows), 1))
        logits = task.runtime.logits(round_to_bytes(posed) if spatial.quantize else posed)
        found, choice = own.margin(logits).masked_fill(own.is_adversarial(logits), torch.inf).view(len(rows), -1).max(1)
        better = found > margins[rows]
        best[rows[better]] = posed.unflatten(0, (len(rows), -1))[better, choice[better]]
        margins[rows[better]] = found[better]
        rows = rows[found < torch.inf]
    return best


def _spread_out(poses: Tensor) -> Tensor:
    """Order the poses so that each is the farthest from those before it. The corners, which break most, come first."""
    points = (poses / poses.abs().amax(0)).nan_to_num()
    # Rotations do more harm than shifts.
    points[:, 0] *= 2
    gaps, order = points.norm(dim=1), []
    for _ in poses:
        order.append(row := int(gaps.argmax()))
        gaps = gaps.minimum((points - points[row]).norm(dim=1))
        gaps[row] = -1
    return poses[order]
