"""A step's inputs, loaded, and checked to belong together."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from traso.cli.framework.model_import import import_command, save_model
from traso.cli.framework.resolution import OPTIONS, Resolver
from traso.data import sources
from traso.data.dataset import Dataset
from traso.data.files import read_listing
from traso.data.folders import list_unlabelled
from traso.data.images import Images
from traso.data.labels import are_names
from traso.data.splits import unseen
from traso.detect.detector import Detector
from traso.disk import check_space
from traso.errors import InputError
from traso.evaluation.pairing_check import check_pairing
from traso.evaluation.run import AdversarialSet
from traso.models.building import assemble, describe
from traso.models.classifier import Classifier
from traso.models.examination import Examination
from traso.models.pairing import framed_images, images_for
from traso.runtime import Runtime, RuntimeOptions
from traso.store import trust
from traso.store.hdf5.artifact import Artifact
from traso.store.kinds.adversarial import read_adversarial, starts_from
from traso.store.kinds.dataset import read_dataset, stored_size, write_dataset
from traso.store.kinds.detector import check_guards, read_detector
from traso.store.kinds.examinations import keep_examination
from traso.store.kinds.model import read_model
from traso.threats.table import choose_budgets
from traso.threats.threat import Threat
from traso.usercode import SourceFile

if TYPE_CHECKING:
    from traso.cli.framework.step import Step

log = logging.getLogger(__name__)
_ENOUGH_TO_PAIR = 64


class Inputs:
    def __init__(self, step: "Step", values: Mapping[str, Any], piped: Mapping[str, list[Path]]) -> None:
        self._step = step
        named = {kind: _listed(values[option]) for kind, option in OPTIONS.items() if option in values}
        self.resolver = Resolver(step.store, named, piped, {"dataset": self._import_data, "model": self._import_model})
        self.piped = self.resolver.piped
        self._used: dict[str, Artifact] = {}
        if values.get("trust"):
            trust.remember(SourceFile.read(values["trust"]))

    @property
    def used(self) -> list[Artifact]:
        return list(self._used.values())

    def use(self, artifact: Artifact) -> Artifact:
        """Make it part of the lineage of the step's outputs."""
        self._step.store.touch(artifact.kind, artifact.digest)
        return self._used.setdefault(artifact.digest, artifact)

    @cached_property
    def model_artifact(self) -> Artifact:
        def fits(model: Artifact) -> bool:
            return all(_belong(model, dataset) for dataset in self.resolver.given("dataset"))

        return self.use(self.resolver.required("model", fits))

    @cached_property
    def dataset_artifact(self) -> Artifact:
        def fits(dataset: Artifact) -> bool:
            return all(_belong(model, dataset) for model in self.used if model.kind == "model")

        return self.use(self.resolver.required("dataset", fits))

    @cached_property
    def model(self) -> Classifier:
        return read_model(self.model_artifact, store=self._step.store.root)

    @cached_property
    def dataset(self) -> Dataset:
        return read_dataset(self.dataset_artifact)

    def runtime(self, images: Images, options: RuntimeOptions, *, labelled: bool) -> Runtime:
        """The model's, read as it always was, and checked against the data if the images are of that."""
        model, step = self.model, self._step
        detector = next((read_detector(artifact) for artifact in self.used if artifact.kind == "detector"), None)
        if detector is None and model.card.reading is None:
            examination = Examination.of(model, images, len(self.dataset.classes) if labelled else 0)
            keep_examination(step.store.root, self.model_artifact, examination, step.workspace.draft())
            model.card = replace(model.card, reading=examination.reading)
        runtime = Runtime(model, images, options, detector.reading_of(model) if detector else None)
        if labelled:
            sizes = {name: len(split) for name, split in self.dataset.splits.items()}
            split = "test" if sizes["test"] >= _ENOUGH_TO_PAIR else max(sizes, key=sizes.__getitem__)
            spell = partial(import_command, self.model_artifact)
            check_pairing(runtime, model, images_for(model, self.dataset, split), (self.dataset, split), spell)
        return runtime

    def test_images(self) -> Images:
        """The test split, less any images that are in the training split or that the model was trained on."""
        in_training = [torch.from_numpy(split.keys) for name, split in self.dataset.splits.items() if name == "train"]
        return self.unseen(images_for(self.model, self.dataset), *in_training)

    def unseen(self, images: Images, *training_keys: Tensor) -> Images:
        return unseen(images, torch.cat([self.model_artifact.keys("seen_keys"), *training_keys]))

    def image_files(self, path: Path, shape: Sequence[int] | None) -> Images:
        """Unlabelled images. They are brought to `shape`, if there is one, even for a model of no fixed size."""
        card, step = self.model.card, self._step
        files = read_listing(list_unlabelled(path), step.progress, skip=step.asked.skips_broken)
        return framed_images(card.told(input_size=tuple(shape)) if shape else card, files)

    def sets(self, *, of_dataset: bool = True) -> list[AdversarialSet]:
        artifacts = self.resolver.given("adversarial")
        sets = [read_adversarial(self.use(artifact), self.model_artifact) for artifact in artifacts]
        for artifact, stored in zip(artifacts, sets, strict=True) if of_dataset else ():
            if artifact.inputs["dataset"] != [self.dataset_artifact.digest]:
                raise InputError(f"{artifact.name} was made from other data. Leave --data out, or attack this data.")
            if stored.images.index[-1] >= len(self.dataset.splits["test"]):
                raise InputError(f"{artifact.name} has examples of images that its data lacks. Attack it again.")
            if not stored.transfer and stored.images.shape != framed_images(self.model.card, self.dataset).shape:
                raise InputError(f"{artifact.name} has images of another size than its model takes. Attack it again.")
            if stored.transfer and not starts_from(artifact, stored, images_for(self.model, self.dataset)):
                raise InputError(
                    f"{artifact.name} was made for a model that sizes or crops its images in another way, "
                    "and an adversarial set is never resized. Attack this model."
                )
        return sets

    def detector(self, *, required: bool) -> Detector | None:
        if not required and not self.resolver.given("detector"):
            return None
        return read_detector(self.detector_artifact())

    def detector_artifact(self) -> Artifact:
        def fits(detector: Artifact) -> bool:
            model = self.resolver.inherited("model")
            return model is None or detector.inputs["model"] == [model.digest]

        artifact = self.use(self.resolver.required("detector", fits))
        check_guards(artifact, self.model_artifact)
        return artifact

    def budgets(
        self, sizes: Sequence[float], norm: str | None, sets: Sequence[AdversarialSet] = (), *, quantize: bool = False
    ) -> list[Threat]:
        """The ones given, else the adversarial sets', else the model's, else L∞ 8/255."""
        known = [stored.budget for stored in sets if stored.budget.bounded]
        trained_for = self.model.card.budget
        return choose_budgets(sizes, norm, known or ([trained_for] if trained_for else []), quantize=quantize)

    def _import_data(self, source: str) -> Artifact:
        step, saved = self._step, list[Artifact]()
        dataset = sources.read_dataset(source, step.progress, sources.Hints(skip_broken=step.asked.skips_broken))
        check_space((step.store.root, stored_size(dataset)))
        arguments = ["import-data", source, *["--on-error", "skip"] * step.asked.skips_broken]
        with step.writing("dataset", [], saved, arguments=arguments, on_the_way=True) as writer:
            write_dataset(writer, dataset, step.progress)
        return saved[0]

    def _import_model(self, spec: str) -> Artifact:
        if Path(spec).is_file() and not spec.endswith(".py"):
            raise InputError(
                f"{spec} is no traso model. Import it first: traso import-model ARCHITECTURE --weights {spec}"
            )
        card, source = describe(spec)
        model, saved = assemble(card, source, None, self._step.seed), list[Artifact]()
        arguments = ["import-model", spec, "--seed", str(self._step.seed)]
        save_model(
            model, source, partial(self._step.writing, "model", [], saved, arguments=arguments, on_the_way=True), saved
        )
        return saved[0]


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _belong(model: Artifact, dataset: Artifact) -> bool:
    try:
        classifier, images = read_model(model), read_dataset(dataset)
    except InputError as error:
        log.warning("Passed over: %s", error)
        return False
    # Bare indices fit any model of their size, which is no reason to guess one that learnt other classes.
    if (
        "dataset" in model.inputs
        and images.classes
        and not are_names(images.classes)
        and classifier.card.classes != images.classes
    ):
        return False
    try:
        images_for(classifier, images)
    except InputError:
        return False
    return True
