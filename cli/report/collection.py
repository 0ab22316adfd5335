"""The artifacts of a report, with all that they were made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from traso.cli.output.naming import detector_name, model_name, told_apart
from traso.store.hdf5.artifact import Artifact, name_of
from traso.store.hdf5.digest import flattened, to_json
from traso.store.workspace.catalog import Store

# Those that tell models apart best come first.
_TELLING = ("budget.eps", "budget.norm", "epochs", "loss")


@dataclass(frozen=True)
class Collection:
    artifacts: list[Artifact]  # each after its inputs
    store: Store

    @classmethod
    def of(cls, chosen: Sequence[Artifact], store: Store) -> Collection:
        found = store.lineage(chosen)
        trained = {artifact.step for artifact in found if artifact.kind == "model"}
        searches = [strategy for strategy in store.newest_first("strategy") if strategy.step in trained]
        artifacts = store.lineage(sorted([*found, *searches], key=lambda a: a.provenance.get("created", "")))
        for artifact in artifacts:
            # A dataset is large, and is checked if its images are shown.
            if artifact.kind != "dataset":
                artifact.verify()
        return cls(artifacts, store)

    def of_kind(self, kind: str) -> list[Artifact]:
        return [artifact for artifact in self.artifacts if artifact.kind == kind]

    def input_of(self, artifact: Artifact, kind: str) -> Artifact | None:
        return self._by_digest.get((kind, artifact.inputs.get(kind, [""])[0]))

    def family(self, digest: str) -> str:
        """Name a model, alike for those that differ only by their seed."""
        return self._families.get(digest, name_of("model", digest))

    def member(self, digest: str) -> str:
        """Name a model, so that its seeds are told apart as well."""
        alike = [other for other, family in self._families.items() if family == self.family(digest)]
        seed = self._by_digest["model", digest].settings.get("seed") if len(alike) > 1 else None
        return self.family(digest) + (f", seed {seed}" if seed is not None else "")

    def detector(self, digest: str) -> str:
        found = self._by_digest.get(("detector", digest))
        return detector_name(found) if found else name_of("detector", digest)

    def detector_family(self, detector: Artifact) -> str:
        """Name a detector, alike for those that were asked for in the same way, whatever each then chose."""
        return self._detector_families[detector.digest]

    def detectors_name(self, alike: Sequence[Artifact]) -> str:
        chosen = {detector_name(detector) for detector in alike}
        family = self.detector_family(alike[0]) if alike else ""
        return chosen.pop() + "".join(family.partition(" (")[1:]) if len(chosen) == 1 else family

    @cached_property
    def _detector_families(self) -> dict[str, str]:
        asked = {}
        for detector in self.of_kind("detector"):
            settings, state = detector.settings, detector.settings.get("state", {})
            chose = "finalists" in state
            facts = {key: settings.get(key) for key in ("fpr", "criterion", "limit")}
            facts |= {"passes": len(own) + 1 if isinstance(own := state.get("transforms"), list) else None}
            facts |= {"own images": "calibration/keys" in detector.arrays, "layers": state.get("layers")}
            facts |= {"fitted on": settings.get("fitted_on"), "file": (settings.get("source") or "")[:6]}
            asked[detector.digest] = (settings["method"] if chose else detector_name(detector), facts)
        names = told_apart({to_json(own): own for own in asked.values()})
        return {digest: names[to_json(own)] for digest, own in asked.items()}

    @cached_property
    def _by_digest(self) -> dict[tuple[str, str], Artifact]:
        return {(artifact.kind, artifact.digest): artifact for artifact in self.artifacts}

    @cached_property
    def _families(self) -> dict[str, str]:
        facts = {model.digest: (model_name(model), self._facts(model)) for model in self.of_kind("model")}
        keys = {digest: to_json(own) for digest, own in facts.items()}
        seeds = [(keys[model.digest], to_json(model.settings.get("seed"))) for model in self.of_kind("model")]
        for model, seed in zip(self.of_kind("model"), seeds, strict=True):
            # A repeat of one seed, as on another machine, is no further sample.
            if seeds.count(seed) > 1:
                facts[model.digest][1]["artifact"] = model.digest[:6]
                keys[model.digest] = model.digest
        names = told_apart({keys[digest]: own for digest, own in facts.items()})
        return {digest: names[key] for digest, key in keys.items()}

    def _facts(self, model: Artifact) -> dict[str, Any]:
        """Collect all that decided a model, but for the seed."""
        if "recipe" not in model.settings:
            options = model.provenance.get("options", {})
            weights = options.get("checkpoint") or options.get("weights", "").replace("\\", "/").rpartition("/")[2]
            return {"weights": weights or model.digest[:6], "artifact": model.digest[:6]}
        recipe, card = dict(flattened(model.settings["recipe"])), model.settings["model"]
        facts = {key: recipe.get(key) for key in _TELLING} | recipe
        facts |= {key: model.settings.get(key) for key in ("checkpoint", "limit")}
        facts |= {key: card[key] for key in ("input_size", "source")}
        facts["epochs done"] = len(model.arrays["history/epoch"])
        return facts | {kind: "+".join(d[:6] for d in digests) for kind, digests in model.inputs.items()}
