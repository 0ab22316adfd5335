"""A model beside its baseline, image by image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from traso.evaluation.difference import Difference
from traso.evaluation.drop import DropVerdict, judge_drop
from traso.rates import Rate

_LEVEL = 0.05


@dataclass(frozen=True)
class Paired:
    """For each image, whether it counts for the baseline and for the model."""

    old: Tensor
    new: Tensor

    @cached_property
    def difference(self) -> Difference:
        return Difference.of(self.old, self.new)

    @property
    def lost(self) -> Tensor:
        return self.old & ~self.new


@dataclass(frozen=True)
class ClassDrop:
    label: int
    figure: str
    difference: Difference
    significant: bool = False  # after allowing for the number of classes


@dataclass(frozen=True)
class BaselineComparison:
    baseline: str  # its name
    source_index: Tensor
    labels: Tensor
    figures: Mapping[str, Paired]  # "clean", and "robust" if both were attacked
    doubts: Sequence[str] = ()  # why either model's figure cannot be believed
    notes: Sequence[str] = ()  # where the two were not treated alike
    file_names: Mapping[int, str] = field(default_factory=dict)  # of the images that were lost, by row
    max_drop: float | None = None  # the gate that was asked for

    def __repr__(self) -> str:
        changes = ", ".join(f"{name} {own.difference}" for name, own in self.figures.items())
        return f"BaselineComparison({changes}{', UNRELIABLE' if self.doubts else ''})"

    @property
    def clean(self) -> Difference:
        return self.figures["clean"].difference

    @property
    def robust(self) -> Difference | None:
        return self.figures["robust"].difference if "robust" in self.figures else None

    @property
    def newly_wrong(self) -> Tensor:
        """The rows of the clean images that only the baseline gets right."""
        return self.source_index[self.figures["clean"].lost]

    @property
    def newly_breakable(self) -> Tensor:
        """The rows of the images that are robust only on the baseline."""
        return self.source_index[self.figures["robust"].lost] if self.robust else self.source_index[:0]

    @cached_property
    def class_drops(self) -> list[ClassDrop]:
        """Each class that lost more images than it gained, the clearest first.

        By Holm's method, equal models have any `significant` one in at most 5% of comparisons.
        """
        tested = []
        for name, paired in self.figures.items():
            # A class on which the models agree cannot be a false finding, so it does not count as a test.
            for label in self.labels[paired.old != paired.new].unique().tolist():
                own = self.labels == label
                tested.append(ClassDrop(label, name, Difference.of(paired.old[own], paired.new[own])))
        drops = [drop for drop in tested if drop.difference.value < 0]
        drops.sort(key=lambda drop: (drop.difference.p_value, drop.difference.value))
        for rank, drop in enumerate(drops):
            if drop.difference.p_value > _LEVEL / (len(tested) - rank):
                break
            drops[rank] = replace(drop, significant=True)
        return drops

    def verdict(self, max_drop: float) -> DropVerdict:
        """Judge whether clean and robust accuracy each fell by at most this fraction of the images."""
        judged = judge_drop({name: own.difference for name, own in self.figures.items()}, max_drop)
        return DropVerdict(False, self.doubts) if self.doubts else judged

    @property
    def gate(self) -> DropVerdict | None:
        return None if self.max_drop is None else self.verdict(self.max_drop)

    def metrics(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for name, paired in self.figures.items():
            key, (low, high) = f"{name}_accuracy_change", paired.difference.interval
            found[f"baseline/{name}_accuracy"] = Rate.of(paired.old).value
            found |= {key: paired.difference.value, f"{key}_low": low, f"{key}_high": high}
        found["newly_wrong"] = len(self.newly_wrong)
        found |= {"newly_breakable": len(self.newly_breakable)} if self.robust else {}
        found["classes_fell"] = len({drop.label for drop in self.class_drops if drop.significant})
        found["reliable/comparison"] = not self.doubts
        return found | ({} if self.gate is None else {"max_drop_met": self.gate.met})
