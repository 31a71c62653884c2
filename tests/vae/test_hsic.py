import numpy as np
import pytest
import torch

from card_hf.vae.hsic import hsic, unbiased_dependence


def draw(kind, n):
    if kind == "continuous":
        return torch.randn(n, 1)
    codes = torch.randint(2 if kind == "binary" else 4, (n,))
    return codes[:, None].float() if kind == "binary" else torch.nn.functional.one_hot(codes).float()


def direct_kernel(points):
    distances = np.array([[((a - b) ** 2).sum() for a in points.numpy()] for b in points.numpy()], dtype=float)
    return np.exp(-distances / distances.mean())


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_matches_the_trace_formula_for_several_surrogates_at_once():
    n = 30
    z, surrogates = torch.randn(n, 3), [draw(kind, n) for kind in ("binary", "categorical", "continuous")]
    centring = np.eye(n) - 1 / n

    def trace(a, b):
        return np.trace(direct_kernel(a) @ centring @ direct_kernel(b) @ centring)

    raw = [trace(z, s) / (n - 1) ** 2 for s in surrogates]
    normalized = [trace(z, s) / np.sqrt(trace(z, z) * trace(s, s)) for s in surrogates]
    assert hsic(z, surrogates).tolist() == pytest.approx(raw, rel=1e-4)
    assert hsic(z, surrogates, normalized=True).tolist() == pytest.approx(normalized, rel=1e-4)


@pytest.mark.parametrize("kind", ["binary", "categorical", "continuous"])
@pytest.mark.parametrize("normalized", [False, True])
def test_separates_dependent_from_independent_samples(kind, normalized):
    surrogate, noise = draw(kind, 500), torch.randn(500, 2)
    # S sets the spread and not the mean, so a correlation would miss it.
    dependent = noise * (0.1 + surrogate[:, :1].abs())
    assert hsic(dependent, [surrogate], normalized=normalized) > 5 * hsic(noise, [surrogate], normalized=normalized)


def test_rescaling_the_latents_does_not_evade_it():
    z, surrogate = torch.randn(50, 3), draw("binary", 50)
    torch.testing.assert_close(hsic(1e-3 * z, [surrogate]), hsic(z, [surrogate]))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("n", [1, 8])
def test_a_batch_with_a_constant_surrogate_gives_zero_and_a_finite_gradient(normalized, n):
    z = torch.randn(n, 3, requires_grad=True)
    value = hsic(z, [torch.ones(n, 1)], normalized=normalized).sum()
    value.backward()
    assert value == 0
    assert z.grad.isfinite().all()


def test_the_reported_dependence_has_no_floor_in_small_wide_samples():
    samples = [(torch.randn(40, 64), draw("binary", 40)) for _ in range(50)]
    assert np.mean([float(hsic(z, [s], normalized=True)) for z, s in samples]) > 0.1
    assert np.mean([float(unbiased_dependence(z, s)) for z, s in samples]) == pytest.approx(0, abs=0.02)
