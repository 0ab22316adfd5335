"""What traso asks of a classifier, whatever it is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from traso.models.examination import Examination
from traso.models.outputs import Access
from traso.runtime.cost import Cost
from traso.runtime.masking import Gradients
from traso.runtime.surrogate import Surrogate


class Model(ABC):
    """A classifier of NCHW pixels in [0, 1]. Each call gets a batch of `batch_size` images at most, on `device`.

    `exact` asks for float32, as every verdict does. Without it, a model may answer faster and less precisely.
    """

    classes: int
    cost: Cost
    access: Access = "scores"  # the most that it gives
    is_random = False
    original: nn.Module | None = None  # gives the verdicts, where `module` is only a conversion of it
    device = torch.device("cpu")
    batch_size = 64

    @abstractmethod
    def answer(self, images: Tensor, *, exact: bool) -> Tensor:
        """A row of logits for each image; or its label, if that is all the `access` there is."""

    def logits(self, images: Tensor, *, exact: bool) -> Tensor:
        """A row of logits for each image. Labels come as one-hot rows."""
        answer = self.answer(images, exact=exact)
        return F.one_hot(answer, self.classes).float() if self.access == "labels" else answer

    @property
    def gradients(self) -> Gradients:
        """Whether an attack can follow its gradients, and how."""
        return Gradients(usable=False)

    @property
    def examination(self) -> Examination | None:
        """By which the model is recognised later, if it can be."""
        return None

    def gradient(
        self, images: Tensor, loss: Callable[[Tensor], Tensor], *, exact: bool, surrogate: Surrogate | None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and each image's gradient of its own loss, which is zero for a model that gives none."""
        loss(logits := self.logits(images, exact=exact))
        return logits, torch.zeros_like(images)

    def module(self, *, exact: bool) -> nn.Module:
        """The model as attack libraries take it."""
        module = nn.Module()
        module.forward = lambda images: self.logits(images.detach(), exact=exact)
        return module

    def expect(self, gradients: float, batch_size: int) -> None:  # noqa: B027
        """Prepare for a job that will take so many images' gradients."""
