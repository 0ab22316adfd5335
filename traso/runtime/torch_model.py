"""An `nn.Module` as a model, made as fast as it can be without changing its answers."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from traso.data.images import Images
from traso.errors import blame_input
from traso.models.classifier import Classifier
from traso.models.examination import Examination, examine
from traso.models.opaque import with_originals
from traso.models.outputs import Reading
from traso.models.probe import Probe
from traso.runtime.agreement import Response
from traso.runtime.cost import measure_cost
from traso.runtime.devices import RuntimeOptions, device_for
from traso.runtime.folding import find_folds
from traso.runtime.graphs import Recorder
from traso.runtime.masking import Gradients, examine_gradients
from traso.runtime.model import Model
from traso.runtime.passes import GpuPasses, Passes
from traso.runtime.surrogate import Surrogate
from traso.runtime.twin import Tuning, Twin
from traso.torch_internals.kernels import has_kernels
from traso.torch_internals.settings import has_native_bfloat16, true_float32

log = logging.getLogger(__name__)
_CHECKED_IMAGES = 8
# Multiply-adds an image above which the twins are checked on half as many.
_FEWER_CHECKS_PAY = 2e8
# Multiply-adds an image below which casting costs more than bfloat16 saves.
_BFLOAT16_PAYS = 2e6
# Multiply-adds of forward passes in a job, above which compiling saves more time than it takes.
_COMPILING_PAYS = {"cpu": 3e13, "cuda": 5e15}
# Multiply-adds in a batch up to which a GPU waits for Python.
_GRAPHS_PAY = 3e11


class TorchModel(Model):
    """Two frozen twins of a module: `exact` gives every verdict, in float32, and `fast` only searches.

    Each is the fastest form that agrees with the `plain` copy on a few of the images.
    The module that was passed in is never run or changed.
    """

    access = "gradients"

    def __init__(self, module: nn.Module, images: Images, options: RuntimeOptions, reading: Reading | None) -> None:
        self._options, self.device = options, device_for(module, images, options.device)
        self._passes_of: dict[Twin, Passes] = {}
        self.passes: Counter[str] = Counter()
        self.plain = examine(module, images, self.device, known=reading)
        self.reading, self.classes = self.plain.reading, self.plain.reading.classes
        if said := self.reading.describe():
            log.info("The model is not a plain one. %s", " ".join(said))
        sample = images[:_CHECKED_IMAGES].read(self.device)
        self.cost = measure_cost(self.plain, sample[:2])
        wanted = options.batch_size or self.cost.batch_size(self.device)
        self.batch_size = 1 if self.reading.batches == "one" else wanted
        checked = _CHECKED_IMAGES // 2 if self.cost.multiply_adds > _FEWER_CHECKS_PAY else _CHECKED_IMAGES
        self.sample = sample[: min(checked, self.batch_size)]
        self.exact, self._response = self._exact_twin()
        self.original = with_originals(self.plain)

    def answer(self, images: Tensor, *, exact: bool) -> Tensor:
        if exact and self.original:
            return self.original(images)
        return self._passes(self.module(exact=exact)).logits(images)

    def gradient(
        self, images: Tensor, loss: Callable[[Tensor], Tensor], *, exact: bool, surrogate: Surrogate | None
    ) -> tuple[Tensor, Tensor]:
        passes = self._passes(self.module(exact=exact), surrogate)
        with true_float32(self.device):
            return passes.gradient(images, loss)

    def module(self, *, exact: bool) -> Twin:
        return self.exact if exact else self.fast

    @cached_property
    def examination(self) -> Examination:
        return Examination(self.reading, Probe.of(self.plain, self.sample.shape[1:], self.device))

    @cached_property
    def gradients(self) -> Gradients:
        """Whether gradients can be followed. From then on, every twin goes around whatever hides them."""
        found = examine_gradients(self.exact, self._response)
        if found.surrogate:
            log.info("The model's own gradients cannot be followed, so attacks go around what hides them.")
            self.exact.surrogate = found.surrogate
            self._response = Response.of(self.exact, self.sample)
            self._passes_of.clear()
            vars(self).pop("_unfolded", None)
        return found

    @cached_property
    def fast(self) -> Twin:
        precision, surrogate = self._options.precision, self.gradients.surrogate
        pays = has_native_bfloat16(self.device) and self.cost.multiply_adds >= _BFLOAT16_PAYS
        if precision == "float32" or (precision == "auto" and not pays):
            return self.exact
        for kernels in dict.fromkeys((self.exact.tuning.kernels, False)):
            twin = Twin(self.plain, replace(self.exact.tuning, bfloat16=True, kernels=kernels), self.passes)
            twin.surrogate = surrogate
            if self._response.is_matched_by(twin, bfloat16=True):
                if kernels != self.exact.tuning.kernels:
                    log.info("In bfloat16, torch's private CPU operators do not match this model, and are not used.")
                return twin
        log.info("bfloat16 does not match this model closely enough, so it runs in float32.")
        return self.exact

    def with_layers(self, names: Sequence[str] | None = None) -> tuple[nn.Module, dict[str, nn.Module]]:
        """An exact twin in which these layers, or all, give their own outputs; and its layers, by the user's names."""
        convs = {
            name.removeprefix("model.").removeprefix("network.") for name in self.exact.tuning.folds.values() if name
        }
        twin = self._unfolded if names is None or convs & set(names) else self.exact
        own = twin.model.model
        return twin, dict((own.network if isinstance(own, Classifier) else own).named_modules())

    def recorder(self, model: nn.Module, batch_size: int = 1, *, wanted: bool = True) -> Recorder:
        """Make a recorder of CUDA graphs. They keep their memory, so a batch that keeps the GPU busy gets none."""
        pays = batch_size * self.cost.multiply_adds <= _GRAPHS_PAY
        return Recorder(self.device, model, wanted=wanted and pays and self._options.compile is not False)

    def expect(self, gradients: float, batch_size: int) -> None:
        """Compile the fast twin, if the job is long enough."""
        pays = gradients * self.cost.multiply_adds > _COMPILING_PAYS.get(self.device.type, float("inf"))
        wanted = pays if self._options.compile is None else self._options.compile
        if not wanted or batch_size in self.fast.compiled or self.fast.surrogate:
            return
        log.info("Compiling the model.")
        reference = Response.of(self.exact, self.sample[torch.arange(batch_size) % len(self.sample)])
        self.fast.compiled[batch_size] = torch.compile(self.fast.model, dynamic=False)
        if not reference.is_matched_by(self.fast, bfloat16=self.fast.tuning.bfloat16):
            log.info("Compiling did not give a matching model, so it runs as it is.")
            self.fast.compiled[batch_size] = self.fast.model

    @cached_property
    def _unfolded(self) -> Twin:
        twin = Twin(self.plain, replace(self.exact.tuning, folds={}), self.passes)
        twin.surrogate = self.exact.surrogate
        return twin

    def _passes(self, twin: Twin, surrogate: Surrogate | None = None) -> Passes:
        if surrogate is not None and surrogate != twin.surrogate:
            # Its temperature changes from step to step, which a graph could not follow.
            model, recorder = partial(twin, surrogate=surrogate), self.recorder(twin, wanted=False)
            return GpuPasses(model, self.batch_size, recorder, 0) if self.device.type == "cuda" else Passes(model)
        if self.device.type != "cuda":
            return Passes(twin)
        if twin not in self._passes_of:
            largest = _GRAPHS_PAY / max(1, self.cost.multiply_adds)
            self._passes_of[twin] = GpuPasses(twin, self.batch_size, self.recorder(twin), largest)
        return self._passes_of[twin]

    def _exact_twin(self) -> tuple[Twin, Response]:
        """The fastest float32 twin that agrees with the plain model, and what that does on the sample."""
        plain = Twin(self.plain, Tuning(), self.passes)
        with blame_input("The model fails when gradients are taken", "It must run on images that require them."):
            response = Response.of(plain, self.sample)
        found = find_folds(self.plain.model)
        folds = {f"model.{norm}": conv and f"model.{conv}" for norm, conv in found.items()}
        tunings = [Tuning(True, folds=folds), Tuning(folds=folds), Tuning(True)]
        if kernels := has_kernels(self.device):
            tunings.insert(0, replace(tunings[0], kernels=True))
        twins = (Twin(self.plain, tuning, self.passes) for tuning in tunings)
        twin = next((twin for twin in twins if response.is_matched_by(twin, bfloat16=False)), plain)
        if kernels and not twin.tuning.kernels:
            log.info(
                "torch's private CPU operators do not match this model, so it runs without them (%s).", twin.tuning
            )
        return twin, response
