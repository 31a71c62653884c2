import pytest
import torch
from concept_erasure import LeaceEraser

from card_hf import CardVAE, CardVAEConfig, CardVAETrainer, CardVAETrainingArguments
from card_hf.vae import linear_start

WIDTH = 12


def confounded(kind="continuous", rows=2000):
    torch.manual_seed(0)
    surrogates = {
        "continuous": torch.randn(rows, 1),
        "one-hot": torch.nn.functional.one_hot(torch.randint(3, (rows,))).float(),
        "repeated": torch.randn(rows, 1).repeat(1, 2),
    }[kind]
    features = torch.randn(rows, WIDTH) + surrogates @ torch.randn(surrogates.shape[1], WIDTH)
    return features - features.mean(0), surrogates


def solved(features, surrogates, size=WIDTH):
    return linear_start.solve(zip(features.split(300), surrogates.split(300), strict=True), size, 2)


@pytest.mark.parametrize("kind", ["continuous", "one-hot", "repeated"])
@pytest.mark.parametrize(("rows", "size"), [(2000, 5), (2000, 20), (8, WIDTH)])
def test_z_c_has_no_covariance_with_the_surrogates(kind, rows, size):
    features, surrogates = confounded(kind, rows)
    z_c = features @ solved(features, surrogates, size).bias_free
    assert z_c.shape == (rows, size)
    assert z_c.std() > 0.1
    assert (z_c.T @ (surrogates - surrogates.mean(0)) / rows).abs().max() < 1e-4


def test_the_projection_is_leaces():
    features, surrogates = confounded()
    solution = solved(features, surrogates)
    erased = LeaceEraser.fit(features, surrogates, shrinkage=False, constrain_cov_trace=False)(features)
    torch.testing.assert_close(features @ solution.bias_free, erased @ solution.components, atol=2e-3, rtol=0)


def test_the_started_vae_reconstructs():
    features, surrogates = confounded()
    vae = CardVAE(CardVAEConfig(feature_size=WIDTH, bias_free_size=WIDTH, spurious_size=2))
    linear_start.start_from(vae, solved(features, surrogates))
    assert vae(surrogates, features).reconstruction.mean() < 0.05 * 0.5 * features.square().sum(1).mean()


def test_a_strength_erases_its_share_of_the_covariance(tmp_path):
    features, surrogates = confounded()

    def covariance(strength):
        torch.manual_seed(0)
        vae = CardVAE(CardVAEConfig(feature_size=WIDTH, bias_free_size=WIDTH, spurious_size=2))
        args = CardVAETrainingArguments(tmp_path, use_cpu=True, max_steps=1, learning_rate=0, save_strategy="no")
        rows = {"features": features, "surrogates": surrogates}
        CardVAETrainer(vae, args, rows, strength=strength, starts_linearly=True).train()
        return vae.encode(features=features).z_c.T @ (surrogates - surrogates.mean()) / len(features)

    whole = covariance(0)
    assert whole.abs().max() > 0.1
    torch.testing.assert_close(covariance(0.75), 0.25 * whole, atol=1e-3, rtol=0)
