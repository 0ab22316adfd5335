import pytest
import torch

from traso.detect.calibration.fitting import Examples, Fitting
from traso.detect.detectors import crops, grain
from traso.detect.detectors.spectra import cosine_spectrum, fit_filters, matched_spectrum
from traso.detect.detectors.whitening import fit_whitening, whitened_step
from traso.detect.transforms.variations import vary
from traso.seeds import generator
from traso.threats import round_to_bytes


def pictures(count, side):
    coarse = 0.3 + 0.4 * torch.rand(count, 3, side // 10, side // 10, generator=generator(0))
    return round_to_bytes(torch.nn.functional.interpolate(coarse, side, mode="bicubic"))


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
    stepped = whitened_step(images, fit_whitening(images.detach()))
    signals = torch.cat([cosine_spectrum(stepped), matched_spectrum(images, filters)], 1)
    assert signals.isfinite().all()
    assert torch.autograd.grad(signals.sum(), images)[0].isfinite().all()


@pytest.mark.parametrize("side", [20, 70, 201])
def test_the_whitened_step_opposes_grain_and_has_one_size(side):
    clean = pictures(4, side)
    noise = torch.randn(clean.shape, generator=generator(1)).sign() * torch.tensor([1, 2, 4, 8]).view(-1, 1, 1, 1) / 255
    step = (whitened_step(clean + noise, fit_whitening(clean)) - clean - noise).flatten(1)
    assert (255 * step.square().mean(1).sqrt()).tolist() == pytest.approx([5] * 4, rel=0.1)
    assert torch.cosine_similarity(step, noise.flatten(1)).max() < -0.75


def test_the_grain_network_tells_a_pattern_from_noise_of_its_size(monkeypatch):
    monkeypatch.setattr(grain, "_STEPS", 30)
    monkeypatch.setattr(crops, "_KEPT", 64)
    clean, unseen = pictures(8, 72).chunk(2)
    stripes = torch.tensor([3, -3]).repeat(36) * torch.tensor([1, -1, 1]).view(3, 1, 1) / 255
    fitting = Fitting(None, None)
    fitting.images = clean
    batches = crops.crop_batches(fitting, Examples(clean + stripes, torch.arange(4)), variation=True)
    network = grain.fit_grain(batches, clean, fit_filters(clean, stripes.expand_as(clean)), seed=0)
    harmless = torch.cat([unseen, vary(unseen, "noise", strength=3)])
    assert grain.grain_signal(unseen + stripes, network).min() > 0 > grain.grain_signal(harmless, network).max()
