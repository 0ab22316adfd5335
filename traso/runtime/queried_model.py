"""A model that only answers."""

from functools import cached_property

from torch import Tensor, nn

from traso.data.images import Images
from traso.models.examination import Examination, examine
from traso.models.opaque import Opaque
from traso.models.outputs import Reading
from traso.models.probe import Probe
from traso.runtime.cost import Cost
from traso.runtime.devices import RuntimeOptions
from traso.runtime.masking import Gradients
from traso.runtime.model import Model

# Its work cannot be counted, so it is taken for a usual network's: so many multiply-adds for each value of an image.
_WORK = 10_000


class QueriedModel(Model):
    """A module with an opaque `part`. Beyond its examination it is asked nothing that a job does not need."""

    def __init__(
        self, module: nn.Module, part: Opaque, images: Images, options: RuntimeOptions, reading: Reading | None
    ) -> None:
        self._plain, self._shape, self._why = examine(module, images, known=reading), images.shape, part.why
        self.classes, self.access = self._plain.reading.classes, "labels" if part.source.gives_labels else "scores"
        values = images[:1].read().numel()
        self.cost = Cost(_WORK * values, 4 * values, values, values, 0)
        self.batch_size = options.batch_size or self.cost.batch_size(self.device)

    def answer(self, images: Tensor, *, exact: bool) -> Tensor:
        logits = self._plain(images.clone())
        return logits.argmax(1) if self.access == "labels" else logits

    @property
    def gradients(self) -> Gradients:
        return Gradients(usable=False, lacking=self._why)

    @cached_property
    def examination(self) -> Examination:
        return Examination(self._plain.reading, Probe.of(self._plain, self._shape))
