"""Whatever a model returns, read as logits."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from traso.models.parts import as_scores, parts_of

_TINY, _BELOW_ONE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).eps / 2
Scale = Literal["logits", "probabilities", "sigmoids"]
Access = Literal["gradients", "scores", "labels"]
Batches = Literal["any", "two or more", "one"]


@dataclass(frozen=True)
class Reading:
    """How a model is run, and how its output is read."""

    part: int  # the place of the scores among all that it returns
    width: int
    scale: Scale = "logits"
    batches: Batches = "any"  # the numbers of images that it answers rightly for

    @property
    def classes(self) -> int:
        return max(2, self.width)

    def describe(self) -> list[str]:
        """A sentence for each way in which the model is not a plain one."""
        said = {
            f"Its scores are part {self.part} of what it returns.": self.part > 0,
            "It gives one score, which is read as class 1 against class 0.": self.width == 1,
            "It gives probabilities, whose logarithms are used as logits.": self.scale == "probabilities",
            "It gives a sigmoid for each class, whose log-odds are used as logits.": self.scale == "sigmoids",
            "It fails on a batch, or its answer depends on the batch, so it gets one image at a time.": (
                self.batches == "one"
            ),
        }
        return [sentence for sentence, applies in said.items() if applies]


class Logits(nn.Module):
    """Gives one logit for each class, whether the model does or gives probabilities or a single score."""

    def __init__(self, model: nn.Module, reading: Reading) -> None:
        super().__init__()
        self.model, self.reading = model, reading
        self.in_training = reading  # many models return something else in training mode

    def forward(self, images: Tensor) -> Tensor:
        scores, scale = self.scores(images), (self.in_training if self.training else self.reading).scale
        if self.reading.width == 1:
            scores = torch.cat([torch.zeros_like(scores) if scale == "logits" else 1 - scores, scores], 1)
        if scale == "logits":
            return scores
        logits = log_of(scores)
        return logits - (1 - scores).clamp_min(_BELOW_ONE / 2).log() if scale == "sigmoids" else logits

    def scores(self, images: Tensor) -> Tensor:
        """The model's own scores, one row an image."""
        reading = self.in_training if self.training else self.reading
        if reading.batches == "one" and len(images) > 1:
            return torch.cat([self.scores(image.clone()) for image in images.split(1)])
        if reading.batches == "two or more" and len(images) == 1:
            return self.scores(torch.cat([images, images]))[:1]
        return as_scores(list(parts_of(self.model(images)).values())[reading.part], images.shape[0])


def log_of(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(_TINY).log()


def predict(logits: Tensor) -> Tensor:
    """The class of each row, or −1 where a logit is NaN: that is never a right answer."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def logit_scale(logits: Tensor) -> Tensor:
    """The size of each row's two leading logits. The rest may be huge, where a model rules classes out."""
    return logits.topk(2).values.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)


def same_logits(logits: Tensor, reference: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether each logit is within this share of its own size and of that of the leading logits."""
    allowed = tolerance * float(logit_scale(reference).max())
    return torch.allclose(logits, reference, rtol=tolerance, atol=allowed, equal_nan=True)
