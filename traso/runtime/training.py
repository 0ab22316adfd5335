"""Training a model in the runtime's precision and layout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from traso.errors import InputError
from traso.models.copying import copy_model
from traso.models.examination import reading_in_training
from traso.models.outputs import Logits
from traso.runtime.graphs import Recorder
from traso.runtime.runtime import Runtime
from traso.torch_internals.backward_graph import leaves_of


class TrainingRuntime:
    """Makes copies of a runtime's model that can learn, runs them, and hands their weights back to it."""

    def __init__(self, runtime: Runtime) -> None:
        self._model = runtime.torch_model

    def trainable(self) -> Logits:
        """A new copy. It is refused if training would miss some of its weights."""
        model = copy_model(self._model.plain)
        model.in_training = reading_in_training(model, self._model.sample[:2])
        self._model.fast.tuning.arrange(model)
        with torch.enable_grad():
            reached = leaves_of(self.forward(model, self._model.sample[:2]))
        if any(isinstance(weight, nn.Parameter) for weight in reached - set(model.parameters())):
            raise InputError(
                "The model uses weights that are not among its parameters(), so it would be trained only in part. "
                "Make each layer an attribute of the model, or put it in an nn.ModuleList; or freeze those weights."
            )
        if not reached and any(weight.requires_grad for weight in model.parameters()):
            raise InputError(
                "No gradient reaches the model's weights, so it cannot be trained. "
                "Take no_grad, inference_mode or detach out of its forward()."
            )
        return model.train()

    def forward(self, trainable: nn.Module, images: Tensor, *, exact: bool = False) -> Tensor:
        return self._model.module(exact=exact).tuning.run(trainable, images)

    def arithmetic(self) -> AbstractContextManager[None]:
        """The precision that `forward` and its backward pass must run in."""
        return self._model.fast.tuning.arithmetic(self._model.device)

    @contextmanager
    def evaluating(self, trainable: nn.Module) -> Iterator[None]:
        """Put a copy in eval mode for a while, in which it draws nothing and moves no statistics."""
        trainable.eval()
        try:
            yield
        finally:
            trainable.train()

    @property
    def matrix_dtype(self) -> torch.dtype:
        """The type for products of matrices that need not be exact."""
        return torch.bfloat16 if self._model.fast.tuning.bfloat16 else torch.float32

    def load(self, trainable: nn.Module, *, for_verdicts: bool = True) -> None:
        """Have the runtime attack these weights, and also judge by them unless only an attack is to come."""
        self._model.original = None
        for twin in {self._model.fast, self._model.module(exact=for_verdicts)}:
            twin.load(trainable)

    def recorder(self, trainable: nn.Module | None, batch_size: int, *, wanted: bool = True) -> Recorder:
        """A recorder for CUDA graphs of steps that run a copy; or, without one, the runtime's attacks."""
        return self._model.recorder(trainable or self._model.fast, batch_size, wanted=wanted)
