"""A step's inputs, loaded, and checked to belong together."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path

from traso.callbacks import Progress
from traso.cli.framework.invocation import Invocation
from traso.cli.framework.model_import import save_model
from traso.cli.framework.resolution import OPTIONS, Resolver
from traso.data import sources
from traso.data.dataset import Dataset
from traso.data.labels import are_names
from traso.detect.detector import Detector
from traso.disk import check_space
from traso.errors import InputError
from traso.evaluation.run import AdversarialSet
from traso.models.building import assemble, describe
from traso.models.classifier import Classifier
from traso.models.pairing import framed_images, images_for
from traso.store import trust
from traso.store.hdf5 import Artifact, Writer
from traso.store.kinds.adversarial import read_adversarial, starts_from
from traso.store.kinds.dataset import read_dataset, stored_size, write_dataset
from traso.store.kinds.detector import check_guards, read_detector
from traso.store.kinds.model import read_model
from traso.store.workspace.catalog import Store

log = logging.getLogger(__name__)
# `Step.writing`, by which an input that is imported on the way gets into the store.
Writing = Callable[..., AbstractContextManager[Writer]]


class Inputs:
    def __init__(
        self, asked: Invocation, piped: Mapping[str, list[Path]], store: Store, progress: Progress, writing: Writing
    ) -> None:
        self._asked, self._store, self._progress, self._writing, values = asked, store, progress, writing, asked.values
        named = {kind: _listed(values[option]) for kind, option in OPTIONS.items() if option in values}
        self.resolver = Resolver(store, named, piped, {"dataset": self._import_data, "model": self._import_model})
        self.resolver.experiment, self.piped = asked.experiment, self.resolver.piped
        self._used: dict[str, Artifact] = {}
        if values.get("trust"):
            trust.remember_file(values["trust"])

    @property
    def used(self) -> list[Artifact]:
        return list(self._used.values())

    def use(self, artifact: Artifact) -> Artifact:
        """Make it part of the lineage of the step's outputs."""
        self._store.touch(artifact.kind, artifact.digest)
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
        return read_model(self.model_artifact, store=self._store.root)

    @cached_property
    def dataset(self) -> Dataset:
        return read_dataset(self.dataset_artifact)

    @property
    def has_dataset(self) -> bool:
        """Whether there is data at hand. A model may have been shipped without what it was trained on."""
        return bool(self.resolver.given("dataset") or self._store.ancestor(self.model_artifact, "dataset"))

    def sets(self, *, of_dataset: bool = True) -> list[AdversarialSet]:
        artifacts = self.resolver.given("adversarial")
        sets = [read_adversarial(self.use(artifact), self.model_artifact) for artifact in artifacts]
        if not of_dataset:
            return sets
        for artifact, stored in zip(artifacts, sets, strict=True):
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

    def detector(self) -> Detector:
        return read_detector(self.detector_artifact())

    def detector_artifact(self) -> Artifact:
        def fits(detector: Artifact) -> bool:
            model = self.resolver.inherited("model")
            return model is None or detector.inputs["model"] == [model.digest]

        artifact = self.use(self.resolver.required("detector", fits))
        check_guards(artifact, self.model_artifact)
        return artifact

    def _import_data(self, source: str) -> Artifact:
        skip, saved = self._asked.skips_broken, list[Artifact]()
        dataset = sources.read_dataset(source, self._progress, sources.Hints(skip_broken=skip))
        check_space((self._store.root, stored_size(dataset)))
        arguments = ["import-data", source, *(["--on-error", "skip"] if skip else [])]
        with self._writing("dataset", [], saved, arguments=arguments, on_the_way=True) as writer:
            write_dataset(writer, dataset, self._progress)
        return saved[0]

    def _import_model(self, spec: str) -> Artifact:
        (card, source), seed = describe(spec), self._asked.values["seed"]
        model, saved = assemble(card, source, None, seed), list[Artifact]()
        arguments = ["import-model", spec, "--seed", str(seed)]
        writing = partial(self._writing, "model", [], saved, arguments=arguments, on_the_way=True)
        save_model(model, source, writing, saved)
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
    has_bare_indices = images.classes and not are_names(images.classes)
    if has_bare_indices and "dataset" in model.inputs and classifier.card.classes != images.classes:
        return False
    try:
        images_for(classifier, images)
    except InputError:
        return False
    return True
