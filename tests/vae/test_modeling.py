import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

from card_hf import CardVAE, CardVAEConfig
from tests import tiny


@pytest.fixture
def token_vae(backbone):
    torch.manual_seed(0)
    config = CardVAEConfig(feature_size=6, bias_free_size=3, spurious_size=2, encoder_type="mlp")
    return CardVAE(config, language_model=AutoModelForCausalLM.from_pretrained(backbone("gpt2")))


def test_kl_is_the_log_ratio_of_posterior_and_prior():
    vae = CardVAE(CardVAEConfig(feature_size=6, bias_free_size=3, spurious_size=2))
    features, surrogates, noise = torch.randn(4, 6), torch.randn(4, 1), torch.randn(4, 5)
    mean, log_variance = (torch.cat(part, dim=1) for part in vae.latent_encoder(features))
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    z = mean + noise * posterior.scale
    expected = posterior.log_prob(z).sum(1) - vae.flow_prior(z, surrogates)
    torch.testing.assert_close(vae(surrogates, features, noise=noise).kl, expected, atol=1e-4, rtol=1e-4)


def test_tokens_and_ready_features_give_the_same_terms(backbone):
    vae = CardVAE.from_backbone(backbone("bert"), bias_free_size=3, spurious_size=2)
    ids, surrogates, noise = torch.randint(10, 99, (4, 7)), torch.randn(4, 1), torch.randn(4, 5)
    torch.testing.assert_close(
        dict(vae(surrogates, input_ids=ids, noise=noise)), dict(vae(surrogates, vae.features(ids), noise=noise))
    )


def test_token_loss_is_the_language_models_cross_entropy_without_padding(token_vae):
    decoder = token_vae.reconstructor
    z, ids = torch.randn(2, 5), torch.randint(10, 99, (2, 9))
    mask = (torch.arange(9) < torch.tensor([[4], [9]])).long()
    prefix = decoder.projection(z[:1]).view(1, 4, -1)
    inputs = torch.cat([prefix, decoder.language_model.get_input_embeddings()(ids[:1, :4])], dim=1)
    labels = torch.cat([torch.full((1, 4), -100), ids[:1, :4]], dim=1)
    expected = 4 * decoder.language_model(inputs_embeds=inputs, labels=labels).loss
    torch.testing.assert_close(decoder(z, ids, mask)[0], expected)


def test_chunks_and_windows_change_neither_loss_nor_gradient(token_vae, monkeypatch):
    z, ids = torch.randn(3, 5, requires_grad=True), torch.randint(10, 99, (3, 2 * tiny.WINDOW))
    mask = (torch.arange(ids.shape[1]) < torch.tensor([[5], [ids.shape[1]], [0]])).long()

    def loss_and_gradient():
        losses = token_vae.reconstructor(z, ids, mask)
        return losses, torch.autograd.grad(losses.sum(), z)

    whole = loss_and_gradient()
    monkeypatch.setattr(token_vae.reconstructor.language_model, "max_batch_tokens", 8, raising=False)
    torch.testing.assert_close(loss_and_gradient(), whole)
    assert float(whole[0][1].detach()) / ids.shape[1] == pytest.approx(float(whole[0][0].detach()) / 5, rel=0.1)


def test_saving_keeps_every_term_and_the_frozen_language_model(token_vae, tmp_path):
    token_vae.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    batch = {
        "surrogates": torch.randn(2, 1),
        "features": torch.randn(2, 6),
        "noise": torch.randn(2, 5),
        "decoder_input_ids": torch.randint(10, 99, (2, 5)),
        "decoder_attention_mask": torch.ones(2, 5),
    }
    torch.testing.assert_close(dict(loaded.train()(**batch)), dict(token_vae.eval()(**batch)))
    assert not any(parameter.requires_grad for parameter in loaded.reconstructor.language_model.parameters())
    assert all(parameter.requires_grad for parameter in loaded.latent_encoder.parameters())
