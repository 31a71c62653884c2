import datasets
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer

from card_hf import CardVAE, CardVAEConfig, CardVAETrainer, CardVAETrainingArguments, InputError
from card_hf.vae.hsic import unbiased_dependence


def vectors(n, seed=0):
    """Three latents of content and one that follows S, mixed linearly."""
    generator = torch.Generator().manual_seed(seed)
    surrogates = torch.randint(2, (n, 1), generator=generator).float()
    latents = torch.randn(n, 4, generator=generator)
    latents[:, 3:] += 4 * surrogates
    mixing = torch.linalg.qr(torch.randn(6, 6, generator=torch.Generator().manual_seed(1))).Q[:4]
    return {"features": latents @ mixing, "surrogates": surrogates, "content": latents[:, :3]}


def trainer_for(folder, rows, eval_rows=None, **settings):
    torch.manual_seed(0)
    vae = CardVAE(CardVAEConfig(feature_size=6, bias_free_size=3, spurious_size=1))
    settings = {
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
        "max_steps": 4,
        "warmup_steps": 0,
    } | settings
    return CardVAETrainer(vae, CardVAETrainingArguments(str(folder), **settings), rows, eval_rows)


@pytest.mark.slow
def test_hsic_frees_z_c_of_the_surrogate_and_keeps_the_content(tmp_path):
    held_out, z_c = vectors(500, seed=2), {}
    for weight in (0.0, 1.0):
        trainer = trainer_for(
            tmp_path, vectors(2000), hsic_weight=weight, kl_weight=0, learning_rate=0.02, max_steps=250
        )
        trainer.train()
        z_c[weight] = trainer.model.encode(features=held_out["features"]).z_c.detach()
    assert unbiased_dependence(z_c[0.0], held_out["surrogates"]) > 0.1
    assert unbiased_dependence(z_c[1.0], held_out["surrogates"]) < 0.02
    design = torch.cat([z_c[1.0], torch.ones(500, 1)], dim=1)
    residual = design @ torch.linalg.lstsq(design, held_out["content"]).solution - held_out["content"]
    assert residual.square().mean() < 0.1


def test_every_term_reaches_tensorboard_and_they_add_up_to_the_loss(tmp_path):
    rows = vectors(64) | {"twin_features": vectors(64, seed=3)["features"]}
    weights = {"kl_weight": 0.1, "hsic_weight": 3.0, "twin_weight": 2.0}
    trainer = trainer_for(
        tmp_path, rows, rows, report_to="tensorboard", logging_steps=2, eval_strategy="steps", **weights
    )
    assert isinstance(trainer, Trainer)
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    for split in ("train", "eval"):
        last = {name: events.Scalars(f"{split}/{name}")[-1].value for name in ("loss", *trainer.term_names)}
        assert last["loss"] == pytest.approx(
            last["reconstruction"] + 0.1 * last["kl"] + 3 * last["hsic"] + 2 * last["twin"], rel=1e-4
        )


@pytest.mark.parametrize("step", [3, 4])
def test_a_resumed_run_ends_with_the_same_weights(tmp_path, step):
    settings = {"max_steps": 9, "per_device_train_batch_size": 32, "save_strategy": "steps", "save_steps": step}
    whole = trainer_for(tmp_path / "whole", vectors(90), **settings)
    whole.train()
    resumed = trainer_for(tmp_path / "resumed", vectors(90), **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / f"checkpoint-{step}"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_tensors_lists_and_datasets_train_alike(tmp_path):
    columns = vectors(40)
    dataset = datasets.Dataset.from_dict({"features": columns["features"], "surrogates": columns["surrogates"][:, 0]})
    losses = [trainer_for(tmp_path, rows).train().training_loss for rows in (columns, dataset, dataset.to_list())]
    assert losses == pytest.approx([losses[0]] * 3)


def test_a_missing_column_and_a_diverged_loss_are_named(tmp_path):
    with pytest.raises(InputError, match="surrogates"):
        trainer_for(tmp_path, {"features": torch.randn(8, 6)})
    with pytest.raises(InputError, match="Lower the learning rate"):
        trainer_for(tmp_path, vectors(40), learning_rate=1e30).train()
