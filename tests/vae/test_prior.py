import pytest
import torch

from card_hf.vae.prior import FlowPrior, sigmoidal_transform


def random_prior(bias_free_size, spurious_size, surrogate_size, layers=1):
    """Far from the identity flow, where every property would hold trivially."""
    torch.manual_seed(0)
    prior = FlowPrior(bias_free_size, spurious_size, surrogate_size, hidden_size=16, units=4, layers=layers)
    for parameter in prior.parameters():
        torch.nn.init.normal_(parameter, std=0.25)
    return prior


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("surrogate", [-1.0, 2.0])
@torch.no_grad()
def test_density_integrates_to_one_in_two_dimensions(layers, surrogate):
    axis = torch.linspace(-25, 25, 501)
    grid = torch.cartesian_prod(axis, axis)
    density = random_prior(1, 1, 1, layers)(grid, torch.full((len(grid), 1), surrogate)).exp()
    assert float(density.sum() * (axis[1] - axis[0]) ** 2) == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("layers", [1, 3])
def test_log_determinant_matches_autograd(layers):
    flow = random_prior(3, 2, 2, layers).flow
    z, surrogates = torch.randn(5), torch.randn(1, 2)
    jacobian = torch.autograd.functional.jacobian(lambda z: flow(z[None], surrogates)[0][0], z)
    torch.testing.assert_close(flow(z[None], surrogates)[1][0], jacobian.slogdet().logabsdet)
    # A fully connected DAG: every earlier latent is a parent, and no later one.
    assert torch.equal(jacobian != 0, torch.ones(5, 5).tril().bool())


def test_z_c_ignores_the_surrogate_and_z_s_while_every_z_s_sees_the_surrogate():
    flow = random_prior(3, 2, 2).flow
    z, surrogates = torch.randn(8, 5), torch.randn(8, 2)
    other_z = torch.cat([z[:, :3], torch.randn(8, 2)], dim=1)
    for before, after in zip(flow.elementwise(z, surrogates), flow.elementwise(other_z, -surrogates), strict=True):
        assert torch.equal(before[:, :3], after[:, :3])
    assert (flow(z, surrogates)[0] != flow(z, -surrogates)[0])[:, 3:].all()


def test_the_transform_is_the_identity_at_zero_parameters_and_finite_in_the_tails():
    z = torch.tensor([[-200.0, 0.5, 200.0]])
    y, log_derivative = sigmoidal_transform(z, torch.zeros(3, 4, 1, 3))
    torch.testing.assert_close(y, z, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(log_derivative, torch.zeros_like(z), rtol=0, atol=1e-3)
