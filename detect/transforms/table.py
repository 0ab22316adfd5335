"""The table of transformations, and their names: `KIND[:VARIANT][:STRENGTH]`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from traso.detect.transforms import operations as ops
from traso.detect.transforms.noise import dither, noise
from traso.errors import InputError, check_choice, look_up
from traso.sizes import parse_number


@dataclass(frozen=True)
class Kind:
    apply: Callable[[Tensor, str, float], Tensor]  # of images, a variant and a strength
    candidates: str = ""  # each [VARIANT:]STRENGTH that calibration tries; if none, the default
    default: float = 0.0  # strength
    limits: tuple[float, float] = (0, 0)
    variants: tuple[str, ...] = ("",)  # the first is the default
    whole: bool = False  # whether the strength is a whole number
    neutral: float | None = None  # the strength that changes nothing
    has_gradient: bool = True
    mirrored: bool = False  # whether the opposite change is made too, and the logits of the two are averaged
    reserve: bool = False  # whether calibration tries it only where the others catch little


_AXES, _DIRECTIONS = ("horizontal", "vertical"), ("down", "up", "right", "left")
_NOISES = ("gaussian", "poisson", "salt", "pepper", "salt-pepper", "speckle")
_FILTERS = ("maximum", "minimum", "median", "mean", "gaussian")
KINDS = {
    "noise": Kind(
        noise, "0.005 0.02 0.05 speckle:0.05 salt-pepper:0.005", 0.02, (1e-4, 1), _NOISES, has_gradient=False
    ),
    "smooth": Kind(ops.smooth, "maximum:2 median:2 median:3 mean:2 gaussian:3", 3, (2, 9), _FILTERS, whole=True),
    "bit-depth": Kind(ops.bit_depth, "3 4 5 6 7", 7, (1, 7), whole=True, has_gradient=False),
    "compress": Kind(ops.compress, "0.3 0.6 0.9", 0.9, (0.01, 0.99)),
    "translate": Kind(ops.translate, "1 2 4 7 right:1 right:4", 1, (1, 256), _DIRECTIONS, whole=True),
    "flip": Kind(ops.flip, "horizontal", variants=_AXES),
    "rotate": Kind(ops.rotate, "-15 -5", -15, (-180, 180), neutral=0),
    "shear": Kind(ops.shear, "0.1 0.3", 0.3, (-2, 2), _AXES, neutral=0),
    "scale": Kind(ops.scale, "1.05 1.1 1.3 1.7", 1.1, (0.25, 4), neutral=1),
    "dither": Kind(dither, "0.002 0.004", 0.002, (1e-4, 0.5), has_gradient=False, mirrored=True, reserve=True),
    "degrain": Kind(ops.degrain, "0.015", 0.015, (1e-3, 0.5), has_gradient=False, reserve=True),
}


@dataclass(frozen=True)
class Transform:
    kind: str
    variant: str
    strength: float

    @classmethod
    def parse(cls, spec: str) -> Transform:
        name, *details = spec.strip().lower().split(":")
        kind = look_up(name, KINDS, "transformation")
        variant, strength = kind.variants[0], kind.default
        if details and details[0][:1].isalpha() and variant:
            variant = check_choice(details.pop(0), kind.variants, f"variant of {name}:")
        if details and not kind.default:
            raise InputError(f"{name} takes no strength. Use {name}:{variant}.")
        if details:
            strength = parse_number(":".join(details))
        low, high = kind.limits
        if not low <= strength <= high or (kind.whole and strength % 1):
            number = "whole number" if kind.whole else "number"
            raise InputError(f"The strength of {name} must be a {number} from {low:g} to {high:g}; got {strength:g}.")
        if strength == kind.neutral:
            raise InputError(f"{spec} changes nothing, so it can detect nothing. Try {name}:{kind.default:g}.")
        return cls(name, variant, float(strength))

    def check_fits(self, height: int, width: int) -> None:
        if self.kind == "translate" and self.strength >= (height if self.variant in ("down", "up") else width):
            raise InputError(f"{self} leaves nothing of an image of {height}×{width} pixels. Try translate:1.")

    def __call__(self, images: Tensor) -> Tensor:
        kind = KINDS[self.kind]
        moved = kind.apply(images, self.variant, self.strength)
        return moved if kind.has_gradient else straight_through(moved, images)

    def __str__(self) -> str:
        strength = repr(self.strength).removesuffix(".0") if self.strength else ""
        return ":".join(part for part in (self.kind, self.variant, strength) if part)


def parse_transforms(spec: str) -> list[Transform]:
    """Parse one name, or a few that are joined by `+`."""
    return [Transform.parse(part) for part in re.split(r"\+(?![\d.])", spec)]


def logits_under(transform: Callable[[Tensor], Tensor], model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """The logits of the transformed images. A mirrored change cancels the model's slope, and leaves how it bends."""
    changed = transform(images)
    if isinstance(transform, Transform) and KINDS[transform.kind].mirrored:
        return (model(changed) + model(2 * images - changed)) / 2
    return model(changed)


def straight_through(result: Tensor, images: Tensor) -> Tensor:
    """`result`, with the gradient of `images` (BPDA), so that rounding hides nothing from an attack."""
    return result.detach() + (images - images.detach()) if images.requires_grad else result


def candidates(*, reserve: bool = False) -> list[Transform]:
    """The transformations that calibration chooses among, at first or in reserve."""
    kinds = {name: kind for name, kind in KINDS.items() if kind.reserve == reserve}
    specs = [f"{name}:{details}" for name, kind in kinds.items() for details in kind.candidates.split(" ")]
    return [Transform.parse(spec.removesuffix(":")) for spec in specs]
