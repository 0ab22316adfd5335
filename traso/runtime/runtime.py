"""A model made ready for one device."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.errors import InputError, blame_input
from traso.models.copying import copy_model
from traso.models.outputs import Logits, Reading
from traso.runtime.agreement import Response
from traso.runtime.backward_graph import leaves_of
from traso.runtime.cost import measure_cost
from traso.runtime.devices import RuntimeOptions, has_native_bfloat16, true_float32
from traso.runtime.examination import Examination, examine
from traso.runtime.folding import find_folds
from traso.runtime.graphs import Recorder
from traso.runtime.kernels import has_kernels
from traso.runtime.masking import Gradients, examine_gradients
from traso.runtime.passes import GpuPasses, Passes
from traso.runtime.placement import device_for
from traso.runtime.surrogate import Surrogate
from traso.runtime.twin import Tuning, Twin

log = logging.getLogger(__name__)
# A loss for each row, from a batch's logits and its place among all the rows.
RowLoss = Callable[[Tensor, slice], Tensor]
_CHECKED_IMAGES = 8
_LARGE_MODEL = 2e8
# Multiply-adds an image below which casting costs more than bfloat16 saves.
_BFLOAT16_PAYS = 2e6
# Multiply-adds of forward passes in a job, above which compiling saves more time than it takes.
_COMPILING_PAYS = {"cpu": 3e13, "cuda": 5e15}
# Multiply-adds in a batch up to which a GPU waits for Python.
_GRAPHS_PAY = 3e11


class Runtime:
    """Two twins of a model: `exact` gives every verdict, in float32, and `fast` only searches.

    Each is the fastest form that agrees with the plain model on a few of the images.
    The model that was passed in is never run or changed.
    """

    def __init__(
        self, model: nn.Module, images: Images, options: RuntimeOptions | None = None, reading: Reading | None = None
    ) -> None:
        self.options = options or RuntimeOptions()
        self.device, self.team = device_for(model, images, self.options.device), self.options.team
        self._passes_of: dict[nn.Module, Passes] = {}
        self.passes: Counter[str] = Counter()
        sample = images[:_CHECKED_IMAGES].read(self.device)
        self._plain = examine(model, images, self.device, classes=int(images.labels.max()) + 1, known=reading)
        self.reading, self.shape, self.classes = self._plain.reading, sample.shape[1:], self._plain.reading.classes
        if said := self.reading.describe():
            log.info("The model is not a plain one. %s", " ".join(said))
        if int(images.labels.max()) >= self.classes:
            raise InputError(
                f"The labels reach {int(images.labels.max())}, but the model has {self.classes} classes, "
                "which count from 0."
            )
        self.cost = measure_cost(self._plain, sample[:2])
        self.batch_size = self.options.batch_size or self.cost.batch_size(self.device)
        if self.reading.batches == "one":
            self.batch_size = 1
        self.block_size = self.cost.block_size(self.device)
        checked = _CHECKED_IMAGES // 2 if self.cost.multiply_adds > _LARGE_MODEL else _CHECKED_IMAGES
        self._sample = sample[: min(checked, self.batch_size)]
        self.exact, self._response = self._exact_twin()

    @cached_property
    def examination(self) -> Examination:
        return Examination.of_examined(self._plain, self.shape)

    @cached_property
    def gradients(self) -> Gradients:
        """Whether gradients can be followed. From then on, every twin goes around whatever hides them."""
        found = examine_gradients(self.exact, self._response)
        if found.surrogate:
            log.info("The model's own gradients cannot be followed, so attacks go around what hides them.")
            self.exact.surrogate = found.surrogate
            self._response = Response.of(self.exact, self._sample)
            self._passes_of.clear()
            vars(self).pop("unfolded", None)
        return found

    @cached_property
    def fast(self) -> Twin:
        precision, surrogate = self.options.precision, self.gradients.surrogate
        pays = has_native_bfloat16(self.device) and self.cost.multiply_adds >= _BFLOAT16_PAYS
        if precision == "float32" or (precision == "auto" and not pays):
            return self.exact
        for kernels in dict.fromkeys((self.exact.tuning.kernels, False)):
            twin = Twin(self._plain, replace(self.exact.tuning, bfloat16=True, kernels=kernels), self.passes)
            twin.surrogate = surrogate
            if self._response.is_matched_by(twin, bfloat16=True):
                return twin
        log.info("bfloat16 does not match this model closely enough, so it runs in float32.")
        return self.exact

    @cached_property
    def unfolded(self) -> Twin:
        """Like `exact`, with every layer as the model has it."""
        twin = Twin(self._plain, replace(self.exact.tuning, folds={}), self.passes)
        twin.surrogate = self.exact.surrogate
        return twin

    def reading_part(self, part: int) -> Twin:
        """A twin that takes its scores from another part of the model's output."""
        return Twin(Logits(self._plain.model, replace(self.reading, part=part)), Tuning(), self.passes)

    def batches(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, count, self.batch_size))

    def blocks(self, images: Images) -> list[Images]:
        """The pieces of a job, small enough that each process of the team gets one."""
        return list(images.blocks(min(self.block_size, math.ceil(len(images) / self.team.size))))

    def recorder(self, model: nn.Module, batch_size: int = 1, *, wanted: bool = True) -> Recorder:
        """Graphs keep their memory, so a batch that is large enough to keep the GPU busy gets none."""
        pays = batch_size * self.cost.multiply_adds <= _GRAPHS_PAY
        return Recorder(self.device, model, wanted=wanted and pays and self.options.compile is not False)

    @torch.no_grad()
    def logits(self, images: Tensor, twin: nn.Module | None = None) -> Tensor:
        """In float32, unless another twin is named."""
        passes = self._passes(self.exact if twin is None else twin)
        parts = [passes.logits(images[rows]) for rows in self.batches(len(images))]
        return torch.cat(parts) if parts else images.new_zeros(0, self.classes)

    @torch.enable_grad()
    def gradient(
        self, images: Tensor, loss: RowLoss, twin: nn.Module | None = None, surrogate: Surrogate | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and each image's gradient of its own loss; from the fast twin, unless another is named."""
        passes = self._passes(self.fast if twin is None else twin, surrogate)
        with true_float32(self.device):
            if images.is_cpu and 0 < len(images) <= self.batch_size:
                return passes.gradient(images, partial(_loss_of, loss, slice(None)))
            logits, gradient = images.new_empty(len(images), self.classes), torch.empty_like(images)
            for rows in self.batches(len(images)):
                logits[rows], gradient[rows] = passes.gradient(images[rows], partial(_loss_of, loss, rows))
        return logits, gradient

    def expect(self, gradients: float, batch_size: int | None = None) -> None:
        """Say how many images' gradients a job will take, so that a long job gets a compiled model."""
        batch_size = min(batch_size or self.batch_size, self.batch_size)
        pays = gradients * self.cost.multiply_adds > _COMPILING_PAYS.get(self.device.type, float("inf"))
        wanted = pays if self.options.compile is None else self.options.compile
        if not wanted or batch_size in self.fast.compiled or self.fast.surrogate:
            return
        log.info("Compiling the model.")
        reference = Response.of(self.exact, self._sample[torch.arange(batch_size) % len(self._sample)])
        self.fast.compiled[batch_size] = torch.compile(self.fast.model, dynamic=False)
        if not reference.is_matched_by(self.fast, bfloat16=self.fast.tuning.bfloat16):
            log.info("Compiling did not give a matching model, so it runs as it is.")
            self.fast.compiled[batch_size] = self.fast.model

    def trainable(self) -> Logits:
        """A copy to train, by way of `forward`. `load` hands its weights back to the twins."""
        model = copy_model(self._plain)
        self.fast.tuning.arrange(model)
        with torch.enable_grad():
            reached = leaves_of(self.forward(model, self._sample[:2]))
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

    def forward(self, trainable: nn.Module, images: Tensor) -> Tensor:
        return self.fast.tuning.run(trainable, images)

    def load(self, trainable: nn.Module) -> None:
        for twin in {self.fast, self.exact}:
            twin.load(trainable)

    def _passes(self, twin: nn.Module, surrogate: Surrogate | None = None) -> Passes:
        if surrogate is not None and surrogate != twin.surrogate:
            # Its temperature changes from step to step, which a graph could not follow.
            model, recorder = partial(twin, surrogate=surrogate), self.recorder(twin, wanted=False)
            return GpuPasses(model, self.batch_size, recorder, 0) if self.device.type == "cuda" else Passes(model)
        if self.device.type != "cuda" or not isinstance(twin, Twin):
            return Passes(twin)
        if twin not in self._passes_of:
            largest = _GRAPHS_PAY / max(1, self.cost.multiply_adds)
            self._passes_of[twin] = GpuPasses(twin, self.batch_size, self.recorder(twin), largest)
        return self._passes_of[twin]

    def _exact_twin(self) -> tuple[Twin, Response]:
        """Also what the plain model does on the sample."""
        plain = Twin(self._plain, Tuning(), self.passes)
        with blame_input("The model fails when gradients are taken", "It must run on images that require them."):
            response = Response.of(plain, self._sample)
        found = find_folds(self._plain.model)
        folds = {f"model.{norm}": conv and f"model.{conv}" for norm, conv in found.items()}
        fastest = [Tuning(True, folds=folds, kernels=True)] * has_kernels(self.device)
        for tuning in (*fastest, Tuning(True, folds=folds), Tuning(folds=folds), Tuning(True)):
            twin = Twin(self._plain, tuning, self.passes)
            if response.is_matched_by(twin, bfloat16=False):
                return twin, response
        return plain, response


def _loss_of(loss: RowLoss, rows: slice, logits: Tensor) -> Tensor:
    return loss(logits, rows)
