"""Whatever a model returns, read as logits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from traso.errors import InputError, blame_input

_TINY = torch.finfo(torch.float32).tiny


class Logits(nn.Module):
    """Gives one logit for each class, whether the model does or gives probabilities or a single score."""

    def __init__(self, model: nn.Module, sample: Tensor) -> None:
        super().__init__()
        self.model = model
        with blame_input(f"The model cannot take images of shape {tuple(sample.shape[1:])}"), torch.no_grad():
            output = model(sample.clone())
            scores = _scores(output, len(sample))
            self.single = scores.shape[1] == 1
            # A lone logit can lie in [0, 1] by chance, but not on wild inputs as well.
            tried = [scores]
            if self.single:
                tried += [_scores(model((sample - 0.5) * gain), len(sample)) for gain in (-100, 100)]
        in_range = all(bool(((values >= 0) & (values <= 1)).all()) for values in tried)
        self.probabilities = in_range and (self.single or bool(((scores.sum(1) - 1).abs() < 1e-3).all()))
        self.classes = max(2, scores.shape[1])
        self.reading = self._reading(output, scores)

    def forward(self, images: Tensor) -> Tensor:
        scores = _scores(self.model(images), len(images))
        if self.single:
            scores = torch.cat([1 - scores if self.probabilities else torch.zeros_like(scores), scores], 1)
        return scores.clamp_min(_TINY).log() if self.probabilities else scores

    def _reading(self, output: Any, scores: Tensor) -> str | None:
        """How the output was read, where it was not plain logits."""
        parts = []
        if not torch.is_tensor(output):
            parts.append(f"returns a {type(output).__name__}, from which its scores are taken")
        if self.single:
            parts.append("gives one score, which is read as class 1 against class 0")
        if self.probabilities:
            parts.append("gives probabilities, whose logarithms are used as logits")
        elif not self.single and bool((scores.logsumexp(1).abs() < 1e-4).all()):
            parts.append("gives log-probabilities, which are used as logits")
        return f"The model {', and '.join(parts)}." if parts else None


def _scores(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, tuple | list):
        output = output[0]
    if not torch.is_tensor(output) or not output.is_floating_point():
        found = output.dtype if torch.is_tensor(output) else type(output).__name__
        raise InputError(f"The model must return scores for each class, but returned {found}.")
    if output.ndim > 2 and output.shape[2:].numel() != 1:
        raise InputError(f"Expected scores of shape (images, classes), got {tuple(output.shape)}.")
    return output.reshape(count, -1).float()


def predict(logits: Tensor) -> Tensor:
    """The class of each row, or −1 where a logit is NaN: that is never a right answer."""
    return logits.argmax(1).masked_fill(logits.isnan().any(1), -1)


def logit_scale(logits: Tensor) -> Tensor:
    """The size of each row's two leading logits. The rest may be huge, where a model rules classes out."""
    return logits.topk(2).values.nan_to_num(0.0, 0.0, 0.0).abs().amax(1)
