"""A frozen copy of a model, made faster without changing what it computes."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from traso.models.copying import copy_model
from traso.models.outputs import Logits
from traso.runtime.folding import Folds, folded_state, remove_norms
from traso.runtime.surrogate import Surrogate
from traso.torch_internals.kernels import plain_attention, use_kernels
from traso.torch_internals.settings import true_float32


@dataclass(frozen=True)
class Tuning:
    channels_last: bool = False
    bfloat16: bool = False
    folds: Folds = field(default_factory=dict)
    kernels: bool = False

    def arrange(self, model: nn.Module) -> None:
        for tensor in model.parameters():
            if self.channels_last and tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)

    def run(self, model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # The flat view makes the gradient contiguous again, as attack libraries expect it.
        # The copy keeps the images from a model that normalises in place.
        images = (images.reshape(-1).view(images.shape) if images.requires_grad else images).clone(memory_format=layout)
        if not (self.bfloat16 or torch.is_autocast_enabled(images.device.type)):
            return model(images)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            return model(images)

    def arithmetic(self, device: torch.device) -> AbstractContextManager[None]:
        """Set the precision. In training it must also cover the backward pass, which may compute activations again."""
        return true_float32(device) if not self.bfloat16 else plain_attention() if self.kernels else nullcontext()

    def __str__(self) -> str:
        parts = {"channels-last": self.channels_last, "BatchNorm folded": any(self.folds.values())}
        return ", ".join(["bfloat16" if self.bfloat16 else "float32", *(name for name, on in parts.items() if on)])


class Twin(nn.Module):
    def __init__(self, model: Logits, tuning: Tuning, passes: Counter[str]) -> None:
        super().__init__()
        self.model, self.tuning, self.passes = copy_model(model), tuning, passes
        # Compiled for one batch size; the rest of a job's batches run as they are.
        self.compiled: dict[int, Callable[[Tensor], Tensor]] = {}
        self.surrogate = Surrogate()
        remove_norms(self.model, tuning.folds)
        self.eval().requires_grad_(False)
        tuning.arrange(self.model)
        for module in self.model.modules():
            # Autocast would cast frozen weights again on every call.
            if tuning.bfloat16 and type(module) in (nn.Conv2d, nn.Linear):
                module.bfloat16()
        self.load(model)

    @torch.no_grad()
    def load(self, model: nn.Module) -> None:
        state = folded_state(model, self.tuning.folds)
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            tensor.copy_(state[name])
        if self.tuning.kernels:
            use_kernels(self.model)

    def forward(self, images: Tensor, surrogate: Surrogate | None = None) -> Tensor:
        """Compute the logits. The backward pass is that of `surrogate`, or else of the twin's own."""
        model: Callable[[Tensor], Tensor] = self.model
        surrogate = self.surrogate if surrogate is None else surrogate
        if images.requires_grad and torch.is_grad_enabled():
            model = partial(surrogate.run, self.model) if surrogate else self.compiled.get(len(images), model)
        with self.tuning.arithmetic(images.device):
            logits = self.tuning.run(model, images)
        self.passes["forward"] += len(images)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: self.passes.update(backward=len(gradient)))
        return logits
