import pytest
import torch

from traso.detect.detectors.fused_signals import blur_colour
from traso.detect.detectors.spectra import cosine_spectrum, fit_filters, matched_spectrum
from traso.seeds import generator


def test_white_noise_has_its_variance_in_every_band():
    images = 0.5 + 4 / 255 * torch.randn(1, 3, 200, 200, generator=generator(0))
    # The second eighteen signals are the mean powers of the flat parts: of colour, these owe nothing to that choice.
    assert cosine_spectrum(images)[0, 27:36].exp().tolist() == pytest.approx([16] * 9, rel=0.15)


def test_the_first_filter_is_the_pattern_of_the_perturbations():
    clean = 0.5 + 0.02 * torch.randn(20, 3, 16, 16, generator=generator(0))
    stripes = torch.tensor([1.0, -1.0, 0.0]).view(3, 1, 1) * torch.tensor([1.0, -1.0]).repeat(16, 8)
    filters = fit_filters(clean, stripes.expand_as(clean) / 255)
    assert torch.cosine_similarity(filters[0].flatten(), stripes[:, :8, :8].flatten(), 0).abs() > 0.7
    before, after = (matched_spectrum(images, filters)[:, 0] for images in (clean, clean + stripes / 64))
    assert after.min() > before.max()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 40), (5, 17, 16), (3, 70, 70)])
def test_any_image_has_finite_signals_and_gradients(shape):
    images = torch.zeros(2, *shape, requires_grad=True)
    filters = fit_filters(images.detach(), images.detach())
    signals = torch.cat([cosine_spectrum(blur_colour(images)), matched_spectrum(images, filters)], 1)
    assert signals.isfinite().all()
    assert torch.autograd.grad(signals.sum(), images)[0].isfinite().all()


def test_blurring_the_colour_keeps_the_brightness():
    images = 0.3 + 0.4 * torch.rand(2, 3, 9, 9, generator=generator(0))
    blurred = blur_colour(images)
    assert torch.allclose(blurred.mean(1), images.mean(1), atol=1e-6)
    assert blurred.std(1).mean() < 0.4 * images.std(1).mean()
