"""A table of models side by side, for one budget and one set of images."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from traso.attacks.findings import ONLY_ASKED
from traso.cli.report.measurements import Scope
from traso.detect.transforms.variations import VARIATIONS
from traso.rates import Rate

ACCURACY, DETECTION, SUCCESS = "Accuracy", "Detection", "Attack success"
VARIED_ALARMS, VARIED_DETECTION = "False alarms under harmless changes", "Detection of saved or resized examples"
OF_DETECTORS = (DETECTION, VARIED_ALARMS, VARIED_DETECTION)
UNCHANGED = "No change"
CORRUPTIONS, CORRUPTED = "Accuracy under common corruptions", "Mean"
CLEAN, WORST = "Clean", "Worst case"
BALANCED_CLEAN, BALANCED_WORST = "Clean, balanced", "Worst case, balanced"
FALSE_ALARMS, PROMISED, ACCEPTED = "False alarms", "Guaranteed at most", "Right and accepted"
FOOLED, UNDETECTED = "Fooled, no detector", "Fooled and unflagged"
ADAPTIVE, OF_SAMPLE = "If the attacker knows it", "Its sample, no detector"
LAST_COLUMNS = (WORST, BALANCED_CLEAN, BALANCED_WORST, FOOLED, UNDETECTED, ADAPTIVE, OF_SAMPLE)
# The headings of the columns that hold no numbers, here and in a comparison with a baseline.
OF_TEXT = ("Model", "Detector", "Accuracy", "Class", "Verdict", "File", "Clean image")
_LOWER_IS_BETTER = (FALSE_ALARMS, FOOLED, UNDETECTED, ADAPTIVE)
_NO_MERIT = (PROMISED, OF_SAMPLE)
_NOT_OF_ATTACKS = (CLEAN, BALANCED_CLEAN, FALSE_ALARMS, ACCEPTED)
_OF_ALL_ATTACKS = (WORST, BALANCED_WORST, FOOLED, UNDETECTED)
WEAK, UNRELIABLE = "†", "‡"
MARKS = {
    WEAK: "Neither the ensemble nor AutoAttack was run, so these figures may flatter.",
    UNRELIABLE: "Unreliable: the attacks may have missed examples.",
}
CAPTIONS = {
    ACCURACY: "Per cent of all the images that are right. The worst case is taken for each image over the attacks "
    "within the budget; an unbounded attack counts there only where it stayed within it.",
    CORRUPTIONS: "Per cent right, as the mean over five severities. These are random changes and no attack, so they "
    "count in no worst case. They are made on the fly, and the figures are not those of the published files.",
    DETECTION: "Per cent, on the half of the images that is kept for reporting. Caught is out of the successful "
    "examples. Fooled is out of the images that were right, by the worst of these attacks, unbounded ones too. "
    "The attack that knows the detector ran on a sample of those.",
    VARIED_ALARMS: "Per cent flagged, of a sample of the clean images. Each gets a strength of its own: "
    + "; ".join(f"{kind}, {variation}" for kind, variation in VARIATIONS.items())
    + ".",
    VARIED_DETECTION: "Per cent caught, of the successful examples that still fool the model after the change.",
    SUCCESS: "Per cent of the images that were right, or of all where there are no labels, for adversarial sets "
    "that no evaluation here includes.",
}


@dataclass(frozen=True)
class Cell:
    """A figure of each seed."""

    values: Sequence[Rate | float]

    @property
    def shares(self) -> list[float]:
        return [value if isinstance(value, float) else value.count / value.total for value in self.values]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.shares)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.shares) if len(self.values) > 1 else None

    @property
    def rate(self) -> Rate | None:
        """The counts, where there is one seed."""
        return self.values[0] if len(self.values) == 1 and isinstance(self.values[0], Rate) else None

    @property
    def estimate(self) -> tuple[float, float, float]:
        """The mean, with the 95% interval of one seed, or a standard deviation of several to each side."""
        spread = self.deviation or 0.0
        return (self.mean, *self.rate.interval) if self.rate else (self.mean, self.mean - spread, self.mean + spread)

    def __str__(self) -> str:
        return f"{100 * self.mean:.1f}" + ("" if self.deviation is None else f" ± {100 * self.deviation:.1f}")


@dataclass(frozen=True)
class Row:
    model: str
    detector: str
    models: frozenset[str]  # their digests
    cells: dict[str, Cell]
    marks: str = ""
    doubts: Sequence[str] = ()

    @property
    def seeds(self) -> int:
        return len(self.models)

    @property
    def marked(self) -> str:
        return f"{self.model} {self.marks}".strip()


@dataclass(frozen=True)
class Comparison:
    kind: str
    scope: Scope
    sample: str  # the images, in words
    columns: list[str]
    rows: list[Row]
    hints: Sequence[str] = ()  # how to get a better table

    @property
    def title(self) -> str:
        budget = self.scope.budget
        at = "" if budget is None else f" at {budget}" if budget.bounded else " with no budget"
        images = f"the report part of {self.sample}" if self.kind in OF_DETECTORS else self.sample
        return f"{self.kind}{at}, on {images}"

    @property
    def caption(self) -> str:
        marks = [f"{mark} {text}" for mark, text in MARKS.items() if any(mark in row.marks for row in self.rows)]
        seeds = ["± is the standard deviation over seeds."] if any(row.seeds > 1 for row in self.rows) else []
        asked = [ONLY_ASKED.text] if self.scope.budget and self.scope.budget.attacker.only_asks else []
        return " ".join([CAPTIONS[self.kind], *asked, *seeds, *marks])

    def best(self) -> set[tuple[int, str]]:
        """Find the best cells of each column, by row number and heading. Those that print alike are tied."""
        found = set()
        for column in (own for own in self.columns if own not in _NO_MERIT):
            sign = -1 if self.kind in (SUCCESS, VARIED_ALARMS) or column in _LOWER_IS_BETTER else 1
            cells = {number: row.cells[column] for number, row in enumerate(self.rows) if column in row.cells}
            merits = {number: sign * float(f"{100 * cell.mean:.1f}") for number, cell in cells.items()}
            if len(set(merits.values())) > 1:
                rivals = {number: merits[number] for number in self._believable(column, list(merits))}
                found |= {(number, column) for number, merit in rivals.items() if merit == max(rivals.values())}
        return found

    def _believable(self, column: str, numbers: list[int]) -> list[int]:
        """Leave out the rows that may lead only because their attacks failed, or were weaker than another row's."""
        if column in _NOT_OF_ATTACKS:
            return numbers
        numbers = [number for number in numbers if UNRELIABLE not in self.rows[number].marks]
        thorough = [number for number in numbers if WEAK not in self.rows[number].marks]
        return thorough if thorough and column in _OF_ALL_ATTACKS else numbers

    def grid(self) -> list[list[str]]:
        """Return the header, and then the rows."""
        grid = [["Model", "Detector", "Seeds", *self.columns]]
        for row in self.rows:
            cells = [str(row.cells.get(column, "–")) for column in self.columns]
            grid.append([row.marked, row.detector, str(row.seeds), *cells])
        unused = {1} if self.kind not in OF_DETECTORS else set()
        unused |= {2} if all(row.seeds == 1 for row in self.rows) else set()
        return [[cell for place, cell in enumerate(line) if place not in unused] for line in grid]
