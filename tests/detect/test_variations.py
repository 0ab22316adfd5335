import io

import numpy as np
import pytest
import torch
from PIL import Image

from traso import InputError
from traso.data.images import Images
from traso.detect.transforms.variations import VARIATIONS, vary


def random_images(*shape):
    return torch.randint(40, 200, shape, generator=torch.Generator().manual_seed(0)) / 255


@pytest.mark.parametrize("kind", VARIATIONS)
@pytest.mark.parametrize("shape", [(3, 9, 13), (1, 8, 8), (2, 5, 1), (5, 1, 1), (1, 1, 17000)])
def test_any_image_becomes_the_same_8_bit_image_in_any_batch(kind, shape):
    images = random_images(3, *shape)
    changed = vary(images, kind, 1)
    assert changed.shape == images.shape
    assert torch.equal(changed, (changed * 255).round().clamp(0, 255) / 255)
    assert torch.equal(changed[2:], vary(Images.of(images)[2:], kind, 1))
    assert vary(images[:0], kind).shape == (0, *shape)


@pytest.mark.parametrize("kind", VARIATIONS)
def test_the_seed_changes_the_draw(kind):
    images = random_images(4, 3, 16, 16)
    assert not torch.equal(vary(images, kind, 0), vary(images, kind, 1))


def test_each_image_has_its_own_strength():
    images = random_images(200, 3, 16, 16)
    deviations = (255 * (vary(images, "noise") - images)).std((1, 2, 3))
    assert np.quantile(deviations, [0, 0.5, 1]) == pytest.approx([1, 4, 7], abs=0.5)


def test_known_answers():
    images = random_images(1, 3, 9, 13)
    file = io.BytesIO()
    Image.fromarray((images[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(file, "JPEG", quality=75)
    assert np.array_equal((vary(images, "jpeg", strength=75)[0] * 255).round().permute(1, 2, 0), Image.open(file))
    assert torch.equal(vary(images, "exposure", strength=2), (2 * images).clamp_max(1))
    assert torch.equal(vary(images, "resize", strength=1), images)
    edge = torch.tensor([100, 100, 100, 100, 100, 200, 200, 200, 200, 200]).view(1, 1, 1, -1) / 255
    # Three tenths of a Gaussian's weight lie beyond the nearest edge of its pixel.
    assert (vary(edge, "sharpen", strength=1) * 255).round().flatten()[4:6].tolist() == [70, 230]
    with pytest.raises(InputError, match="Unknown harmless change"):
        vary(images, "blur")
