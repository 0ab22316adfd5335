"""What every step shares: its seed and options, its test images, and a checked runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from traso.callbacks import Journal, Progress, no_journal, no_progress
from traso.data.dataset import Dataset
from traso.data.images import Images
from traso.data.splits import unseen
from traso.evaluation.pairing_check import as_call, check_pairing
from traso.models.classifier import Classifier, seen_keys
from traso.models.outputs import Reading
from traso.models.pairing import images_for
from traso.runtime import Runtime, RuntimeOptions

# A data set has splits and class names, and goes with a `Classifier`. Images are taken as they are.
Data = Dataset | Images
_ENOUGH_TO_PAIR = 64


@dataclass(eq=False)
class Context:
    """How a step is run. Its methods are hooks, which a command overrides in order to track and resume the step."""

    seed: int = 0
    options: RuntimeOptions | None = None
    progress: Progress = no_progress
    limit: int | None = None  # of the images, as a seeded sample

    def runtime(self, model: nn.Module, images: Images, reading: Reading | None = None, classes: int = 0) -> Runtime:
        """Make the model ready. `classes` is their number, if the data tells."""
        return Runtime(model, images, self.options, reading)

    def journal(self, runtime: Runtime, *job: object) -> Journal:
        """Return the place for the finished blocks of a job. `job` is all that decides them."""
        return no_journal

    def name_run(self, detail: str) -> None:
        """Hear what the step is about to do."""

    def reserve(self, result: int, meanwhile: int = 0) -> None:
        """Hear how many bytes the result will take, and the work on the way."""

    def spell(self, facts: Mapping[str, Any]) -> str:
        """Say how the user states these facts about a model."""
        return as_call(facts)


def held_out_images(model: nn.Module, data: Data) -> Images:
    """Return the test images, less any that are in the training split or that the model was trained on."""
    if isinstance(data, Images):
        return unseen(data, seen_keys(model))
    in_training = [torch.from_numpy(data.splits["train"].keys)] if "train" in data.splits else []
    return unseen(images_for(cast(Classifier, model), data), torch.cat([seen_keys(model), *in_training]))


def paired_runtime(
    model: nn.Module, data: Data, images: Images, context: Context, reading: Reading | None = None
) -> Runtime:
    """Make the model ready for some images of the data, and refuse it if it does not go with that data."""
    runtime = context.runtime(model, images, reading, len(data.classes) if isinstance(data, Dataset) else 0)
    source = None
    if isinstance(data, Dataset):
        sizes = {name: len(split) for name, split in data.splits.items()}
        split = "test" if sizes["test"] >= _ENOUGH_TO_PAIR else max(sizes, key=sizes.__getitem__)
        images, source = images_for(cast(Classifier, model), data, split), (data, split)
    check_pairing(runtime, model, images, source, context.spell)
    return runtime
