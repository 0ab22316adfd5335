"""The fifteen kinds, and their constants for each severity and size of image."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from traso.corruptions import blur, digital, noise, weather

SEVERITIES = (1, 2, 3, 4, 5)
_SIDES = (32, 64, 224)


@dataclass(frozen=True)
class Constant:
    """Its values at the five severities, in CIFAR-10-C, Tiny ImageNet-C and ImageNet-C."""

    at_32: Sequence[float]
    at_64: Sequence[float]
    at_224: Sequence[float]
    growth: int = 0  # past 224 pixels it goes with this power of the side: 1 for a length

    def at(self, side: int, severity: int) -> float:
        """Interpolate in the logarithm of the side. Smaller images than CIFAR's have CIFAR's value."""
        values = [own[severity - 1] for own in (self.at_32, self.at_64, self.at_224)]
        between = np.interp(math.log(side), list(map(math.log, _SIDES)), values)
        return float(between * max(1, side / _SIDES[-1]) ** self.growth)


@dataclass(frozen=True)
class Corruption:
    title: str
    apply: Callable[..., Tensor]  # of NCHW images, their `Draws` and the constants; not yet clipped or rounded
    constants: Mapping[str, Constant]


# fmt: off
CORRUPTIONS = {
    "gaussian_noise": Corruption("Gaussian", noise.gaussian_noise, {
        "sigma": Constant((.04, .06, .08, .09, .1), (.04, .08, .12, .15, .18), (.08, .12, .18, .26, .38)),
    }),
    "shot_noise": Corruption("Shot", noise.shot_noise, {
        "photons": Constant((500, 250, 100, 75, 50), (250, 100, 50, 30, 15), (60, 25, 12, 5, 3)),
    }),
    "impulse_noise": Corruption("Impulse", noise.impulse_noise, {
        "share": Constant((.01, .02, .03, .05, .07), (.01, .02, .05, .08, .14), (.03, .06, .09, .17, .27)),
    }),
    "defocus_blur": Corruption("Defocus", blur.defocus_blur, {
        "radius": Constant((.3, .4, .5, 1, 1.5), (.5, 1, 1.5, 2.5, 3), (3, 4, 6, 8, 10), growth=1),
        "softness": Constant((.4, .5, .6, .2, .1), (.6, .1, .1, .01, .1), (.1, .5, .5, .5, .5)),
    }),
    "glass_blur": Corruption("Glass", blur.glass_blur, {
        "sigma": Constant((.05, .25, .4, .25, .4), (.1, .5, .6, .7, .9), (.7, .9, 1, 1.1, 1.5), growth=1),
        "reach": Constant((1, 1, 1, 1, 1), (1, 1, 1, 2, 2), (1, 2, 2, 3, 4), growth=1),
        "rounds": Constant((1, 1, 1, 2, 2), (1, 1, 2, 1, 2), (2, 1, 3, 2, 2)),
    }),
    "motion_blur": Corruption("Motion", blur.motion_blur, {
        "length": Constant((12, 12, 12, 16, 18), (20, 20, 20, 20, 24), (20, 30, 30, 30, 40), growth=1),
        "sigma": Constant((1, 1.5, 2, 2, 2.5), (1, 1.5, 2, 2.5, 3), (3, 5, 8, 12, 15), growth=1),
    }),
    "zoom_blur": Corruption("Zoom", blur.zoom_blur, {
        "zoom": Constant((1.06, 1.11, 1.15, 1.2, 1.25), (1.06, 1.11, 1.15, 1.2, 1.25), (1.11, 1.15, 1.2, 1.24, 1.3)),
        "frames": Constant((7, 12, 16, 21, 26), (7, 12, 16, 21, 26), (12, 16, 11, 13, 11)),
    }),
    "snow": Corruption("Snow", weather.snow, {
        "mean": Constant((.1, .1, .15, .25, .3), (.1, .1, .15, .25, .3), (.1, .2, .55, .55, .55)),
        "spread": Constant((.2, .2, .3, .3, .3), (.2, .2, .3, .3, .3), (.3, .3, .3, .3, .3)),
        "flake": Constant((1, 1, 1.75, 2.25, 1.25), (1, 1, 1.75, 2.25, 1.25), (3, 2, 4, 4.5, 2.5), growth=1),
        "threshold": Constant((.6, .5, .55, .6, .65), (.6, .5, .55, .6, .65), (.5, .5, .9, .85, .85)),
        "length": Constant((16, 20, 20, 24, 28), (16, 20, 20, 24, 28), (20, 24, 24, 24, 24), growth=1),
        "sigma": Constant((3, 4, 4, 6, 12), (3, 4, 4, 6, 12), (4, 4, 8, 8, 12), growth=1),
        "kept": Constant((.95, .9, .9, .85, .8), (.8, .8, .7, .65, .6), (.8, .7, .7, .65, .55)),
    }),
    "frost": Corruption("Frost", weather.frost, {
        "kept": Constant((1, 1, .9, .85, .75), (1, .9, .8, .75, .7), (1, .8, .7, .65, .6)),
        "added": Constant((.2, .3, .4, .4, .45), (.3, .4, .45, .5, .55), (.4, .6, .7, .7, .75)),
        # traso's own. Small images get the photographs scaled down, which makes them rougher.
        "smoothness": Constant((.7,) * 5, (.82,) * 5, (1.02,) * 5),
    }),
    "fog": Corruption("Fog", weather.fog, {
        "density": Constant((.2, .5, .75, 1, 1.5), (.4, .7, 1, 1.5, 2), (1.5, 2, 2.5, 2.5, 3)),
        "smoothness": Constant((3, 3, 2.5, 2, 1.75), (3, 3, 2.5, 2, 1.75), (2, 2, 1.7, 1.5, 1.4)),
    }),
    "brightness": Corruption("Bright", weather.brightness, {
        "added": Constant((.05, .1, .15, .2, .3), (.1, .2, .3, .4, .5), (.1, .2, .3, .4, .5)),
    }),
    "contrast": Corruption("Contrast", digital.contrast, {
        "factor": Constant((.75, .5, .4, .3, .15), (.4, .3, .2, .1, .05), (.4, .3, .2, .1, .05)),
    }),
    # At 224 pixels as the package imagecorruptions has it, with no affine part.
    "elastic_transform": Corruption("Elastic", digital.elastic_transform, {
        "jitter": Constant((2.56, 2.24, 1.92, 1.6, .96), (5.12, 3.84, 3.84, 1.92, 1.28), (0, 0, 0, 0, 0)),
        # The blur divides the field by its deviation, so the shifts grow as a length does.
        "strength": Constant((0, 1.6, 2.56, 3.2, 3.2), (0, 3.2, 6.4, 6.4, 10.24), (14, 18.2, 23.8, 28, 33.6), growth=2),
        "sigma": Constant((0, 6.4, 1.92, 1.28, .96), (0, 19.2, 5.12, 1.92, 1.92), (2.24,) * 5, growth=1),
    }),
    "pixelate": Corruption("Pixelate", digital.pixelate, {
        "scale": Constant((.95, .9, .85, .75, .65), (.9, .8, .7, .6, .5), (.6, .5, .4, .3, .25), growth=-1),
    }),
    "jpeg_compression": Corruption("JPEG", digital.jpeg_compression, {
        "quality": Constant((80, 65, 58, 50, 40), (65, 58, 50, 40, 25), (25, 18, 15, 10, 7)),
    }),
}
# fmt: on
