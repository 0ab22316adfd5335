"""Small models whose right answers are known."""

import torch
from torch import nn

from traso.attacks.task import Task
from traso.data.images import Images
from traso.runtime import Runtime


class Linear:
    """A linear classifier on images far from 0 and 1, where the nearest boundary has a closed form."""

    def __init__(self, classes=4, shape=(3, 6, 6), count=24, seed=0):
        random = torch.Generator().manual_seed(seed)
        self.images = 0.4 + 0.2 * torch.rand(count, *shape, generator=random)
        layer = nn.Linear(self.images[0].numel(), classes)
        layer.weight.data = torch.randn(layer.weight.shape, generator=random)
        layer.bias.data = -0.5 * layer.weight.data.sum(1)
        self.weight, self.model = layer.weight.data, nn.Sequential(nn.Flatten(), layer).eval()
        self.logits = self.model(self.images).detach()
        self.labels = self.logits.argmax(1)

    def radius(self, norm):
        """Each image's distance to the nearest boundary."""
        gaps = self.logits.amax(1, keepdim=True) - self.logits
        slopes = (self.weight[None] - self.weight[self.labels][:, None]).norm(p=1 if norm == "linf" else 2, dim=2)
        return (gaps / slopes).nan_to_num(nan=torch.inf).amin(1)

    def middle_budget(self, norm):
        """A budget that lies clearly between two images' radii, near the median."""
        radii = self.radius(norm).sort().values[len(self.labels) // 3 : -len(self.labels) // 3]
        widest = (radii[1:] / radii[:-1]).argmax()
        return float(radii[widest] + radii[widest + 1]) / 2


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after
        self.eval()

    def forward(self, images):
        return self.after(self.model(self.before(images)))


def robust_by_closed_form(layer, images, labels, eps):
    """Of a linear layer on the pixels, in L∞ and within [0, 1]."""
    weight, bias = layer.weight.detach(), layer.bias.detach()
    slopes = weight[labels][:, None] - weight[None]
    worst = (images.flatten(1)[:, None] - eps * slopes.sign()).clamp(0, 1)
    leads = (slopes * worst).sum(2) + bias[labels][:, None] - bias
    return (leads.scatter(1, labels[:, None], 1.0) > 0).all(1)


def task_for(model, images, labels, budget, **fields):
    return Task(Runtime(model, Images.of(images, labels)), images, labels, budget, **fields)
