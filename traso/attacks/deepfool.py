"""DeepFool in L2 (Moosavi-Dezfooli et al., 2016)."""

import torch
from torch import Tensor

from traso.attacks.losses import likeliest_rivals, pick
from traso.attacks.task import Task
from traso.runtime.agreement import input_gradient
from traso.threats import L2, per_image

# The authors' nudge, which keeps a step from ending exactly on the boundary.
_NUDGE = 1e-4


def deepfool(task: Task, steps: int = 50, overshoot: float = 0.02, candidates: int = 10) -> Tensor:
    """Step to the nearest linearised boundary among the `candidates` likeliest classes until the class changes."""
    images, moved = task.images.clone(), task.images.clone()
    logits = task.runtime.logits(images)
    rivals = likeliest_rivals(logits, task.labels, max(candidates - 1, 1))
    rows = torch.arange(len(task), device=images.device)
    for _ in range(steps):
        robust = ~task[rows].is_adversarial(logits)
        rows, logits = rows[robust], logits[robust]
        if not len(rows):
            break
        # The gaps are float32 even where the gradients are not: the last steps are smaller than bfloat16's error.
        gaps = (pick(logits, task.labels[rows])[:, None] - logits.gather(1, rivals[rows])).clamp_min(0)
        for batch in task.runtime.batches(len(rows)):
            these = rows[batch]
            step = _nearest_boundary(task[these], images[these], rivals[these], gaps[batch])
            moved[these] = (moved[these] + (1 + overshoot) * step).clamp(0, 1)
        images[rows] = task[rows].project_and_round(moved[rows])
        logits = task.runtime.logits(images[rows])
    return images


@torch.enable_grad()
def _nearest_boundary(task: Task, images: Tensor, rivals: Tensor, gaps: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    logits = task.model(images)
    margins = logits.gather(1, rivals) - pick(logits, task.labels)[:, None]
    step, shortest = torch.zeros_like(images), gaps.new_full((len(images),), torch.inf)
    for margin, gap in zip(margins.T, gaps.T, strict=True):
        normal = input_gradient(margin, images, retain_graph=True)
        distance = gap / L2.size(normal)
        closer = distance < shortest
        step = torch.where(per_image(closer), per_image(distance + _NUDGE) * L2.direction(normal), step)
        shortest = torch.where(closer, distance, shortest)
    return step
