"""The peers of training and detection: each method as a plain float32 loop, with no tuning."""

from collections.abc import Callable

import torch
import torchattacks
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.measuring import for_peer
from traso.runtime.agreement import Response
from traso.runtime.torch_model import TorchModel
from traso.runtime.twin import Tuning, Twin
from traso.search.strategy import Strategy
from traso.training.augmentation import random_shift
from traso.training.losses import Batch
from traso.training.recipe import Recipe

Step = Callable[[Tensor, Tensor], Tensor]


class PlainModel(TorchModel):
    """Runs the model as it was written."""

    def _exact_twin(self) -> tuple[Twin, Response]:
        twin = Twin(self.plain, Tuning(), self.passes)
        return twin, Response.of(twin, self.sample)


def plain_step(model: nn.Module, recipe: Recipe, strategy: Strategy, device: str = "cpu") -> Step:
    """It trains `model`. The losses are traso's own, which are a few lines of plain torch."""
    random, pgd = torch.Generator(device), torchattacks.PGD(model, strategy.eps, strategy.step_size, strategy.steps)
    optimizer = torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
    average = (
        torch.optim.swa_utils.AveragedModel(for_peer(model), use_buffers=True) if recipe.weight_averaging else None
    )

    def examples(images: Tensor, labels: Tensor) -> Tensor:
        model.eval()
        if recipe.loss.name == "trades":
            clean = model(images).detach().softmax(1)
            return _climb(
                images, strategy, lambda points: F.kl_div(model(points).log_softmax(1), clean, reduction="sum")
            )
        if recipe.loss.name == "fat":
            return _until_wrong(model, images, labels, strategy)
        if recipe.loss.name == "n-fgsm":
            noisy = (images + torch.empty_like(images).uniform_(-2, 2) * strategy.eps).clamp(0, 1)
            return torchattacks.FGSM(model, strategy.eps)(noisy, labels)
        return images if recipe.loss.name == "clean" else pgd(images, labels)

    def step(images: Tensor, labels: Tensor) -> Tensor:
        images = random_shift(images, random, flips=True)
        made, start = examples(images, labels), images.new_zeros(())
        batch = Batch(model.train(), images, made, labels, start, recipe.label_smoothing, torch.zeros_like(labels))
        optimizer.zero_grad()
        loss = recipe.loss(batch).mean()
        loss.backward()
        optimizer.step()
        if average:
            average.update_parameters(model)
        return loss.detach()

    return step


def _climb(images: Tensor, strategy: Strategy, loss: Callable[[Tensor], Tensor]) -> Tensor:
    points = images + 0.001 * torch.randn_like(images)
    for _ in range(strategy.steps):
        (gradient,) = torch.autograd.grad(loss(points.requires_grad_()), points)
        points = _stepped(points.detach(), gradient, images, strategy)
    return points


def _until_wrong(model: nn.Module, images: Tensor, labels: Tensor, strategy: Strategy) -> Tensor:
    """As in FAT's own code, an image leaves the batch once it is wrong."""
    points = (images + torch.empty_like(images).uniform_(-strategy.eps, strategy.eps)).clamp(0, 1)
    rows = torch.arange(len(images), device=images.device)
    for _ in range(strategy.steps):
        logits = model(own := points[rows].requires_grad_())
        right = logits.argmax(1) == labels[rows]
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels[rows]), own)
        if not len(rows := rows[right]):
            break
        points[rows] = _stepped(points[rows], gradient[right], images[rows], strategy)
    return points


def _stepped(points: Tensor, gradient: Tensor, images: Tensor, strategy: Strategy) -> Tensor:
    return (
        (points + strategy.step_size * gradient.sign()).clamp(images - strategy.eps, images + strategy.eps).clamp(0, 1)
    )
