"""The table of transformations, and their names: `KIND[:VARIANT][:STRENGTH]`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from traso.detect.transforms import operations
from traso.detect.transforms.noise import noise
from traso.errors import InputError, check_choice, look_up
from traso.sizes import parse_number


@dataclass(frozen=True)
class Kind:
    apply: Callable[[Tensor, str, float], Tensor]
    default: float = 0.0
    limits: tuple[float, float] = (0, 0)
    whole: bool = False  # whether the strength is a whole number
    variants: tuple[str, ...] = ("",)  # the first is the default
    neutral: float | None = None  # the strength that changes nothing
    has_gradient: bool = True


_AXES = ("horizontal", "vertical")
_NOISES = ("gaussian", "poisson", "salt", "pepper", "salt-pepper", "speckle")
_FILTERS = ("maximum", "minimum", "median", "mean", "gaussian")
KINDS = {
    "noise": Kind(noise, 0.02, (1e-4, 1), variants=_NOISES, has_gradient=False),
    "smooth": Kind(operations.smooth, 3, (2, 9), whole=True, variants=_FILTERS),
    "bit-depth": Kind(operations.bit_depth, 7, (1, 7), whole=True, has_gradient=False),
    "compress": Kind(operations.compress, 0.9, (0.01, 0.99)),
    "translate": Kind(operations.translate, 1, (1, 256), whole=True, variants=("down", "up", "right", "left")),
    "flip": Kind(operations.flip, variants=_AXES),
    "rotate": Kind(operations.rotate, -15, (-180, 180), neutral=0),
    "shear": Kind(operations.shear, 0.3, (-2, 2), variants=_AXES, neutral=0),
    "scale": Kind(operations.scale, 1.1, (0.25, 4), neutral=1),
}
_CANDIDATES = """
    noise:0.005 noise:0.02 noise:0.05 noise:speckle:0.05 noise:salt-pepper:0.005
    smooth:maximum:2 smooth:median:2 smooth:median:3 smooth:mean:2 smooth:gaussian:3
    bit-depth:3 bit-depth:4 bit-depth:5 bit-depth:6 bit-depth:7 compress:0.3 compress:0.6 compress:0.9
    translate:1 translate:2 translate:4 translate:7 translate:right:1 translate:right:4 flip:horizontal
    rotate:-15 rotate:-5 shear:0.1 shear:0.3 scale:1.05 scale:1.1 scale:1.3 scale:1.7
"""


@dataclass(frozen=True)
class Transform:
    kind: str
    variant: str
    strength: float

    @classmethod
    def parse(cls, spec: str) -> "Transform":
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


def straight_through(result: Tensor, images: Tensor) -> Tensor:
    """`result`, with the gradient of `images` (BPDA), so that rounding hides nothing from an attack."""
    return result.detach() + (images - images.detach()) if images.requires_grad else result


def candidates() -> list[Transform]:
    """The transformations that calibration chooses among."""
    return [Transform.parse(spec) for spec in _CANDIDATES.split()]
