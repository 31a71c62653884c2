import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig

from card_hf import CardRewardModel, CardScorer, CardVAE, CardVAETrainer, CardVAETrainingArguments
from tests import tiny

IDS = torch.randint(10, 200, (16, 9), generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_stage_one_lora_learns_and_survives_saving_reloading_and_merging(backbone, tmp_path, kind):
    vae = CardVAE.from_backbone(backbone(kind), bias_free_size=4, spurious_size=2)
    features = vae.features(IDS)
    args = CardVAETrainingArguments(str(tmp_path), max_steps=5, learning_rate=0.02, use_cpu=True, disable_tqdm=True)
    rows = {"input_ids": IDS, "features": features, "surrogates": (IDS[:, :1] > 100).float()}
    trainer = CardVAETrainer(vae, args, rows, peft_config=LoraConfig(r=2, target_modules="all-linear"))
    trainer.train()
    trainer.save_model()
    assert (vae.eval().features(IDS) - features).abs().max() > 1e-3

    loaded = CardVAE.from_pretrained(tmp_path)
    for model in (vae, loaded):
        assert all(
            parameter.requires_grad == ("lora_" in name) for name, parameter in model.backbone.named_parameters()
        )
    merged = loaded.to_reward_model()
    merged.save_pretrained(tmp_path / "merged")
    expected = merged.score(vae.encode(IDS).z_c)
    for z_c in (loaded.encode(IDS).z_c, merged.encode(IDS).z_c):
        torch.testing.assert_close(merged.score(z_c), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        CardRewardModel.from_pretrained(tmp_path / "merged")(IDS).logits, expected, atol=1e-4, rtol=0
    )


def lora_step(backbone, folder, dtype=torch.float32, **settings):
    """The adapter after one step of SGD, and how often the first layer ran."""
    torch.manual_seed(0)
    vae = CardVAE.from_backbone(backbone("llama"), dtype=dtype, bias_free_size=4, spurious_size=2)
    rows = {"input_ids": IDS, "features": vae.features(IDS), "surrogates": (IDS[:, :1] > 100).float()}
    settings |= {"max_steps": 1, "warmup_steps": 0, "optim": "sgd", "use_cpu": True, "save_strategy": "no"}
    args = CardVAETrainingArguments(str(folder), **settings)
    trainer = CardVAETrainer(vae, args, rows, peft_config=LoraConfig(r=2, target_modules="all-linear"))
    passes = []
    vae.backbone.layers[0].self_attn.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    return torch.cat([p.detach().flatten() for name, p in vae.named_parameters() if "lora_B" in name]), sum(passes)


def test_checkpointing_and_bfloat16_keep_the_adapters_gradient(backbone, tmp_path):
    plain, plain_passes = lora_step(backbone, tmp_path)
    checkpointed, passes = lora_step(backbone, tmp_path, activation_checkpointing=True)
    assert (plain_passes, passes) == (1, 2)
    torch.testing.assert_close(checkpointed, plain, atol=1e-9, rtol=1e-4)
    for settings in ({"bf16": True}, {"dtype": torch.bfloat16}):
        half, _ = lora_step(backbone, tmp_path, **settings)
        assert half.dtype == torch.float32
        assert torch.cosine_similarity(half, plain, dim=0) > 0.95


@pytest.mark.trl
def test_stage_two_lora_warns_and_keeps_its_scores(saved_model, tmp_path):
    trainer = trl.RewardTrainer(
        saved_model("bert"),
        trl.RewardConfig(str(tmp_path), learning_rate=0.01, use_cpu=True, bf16=False),
        train_dataset=Dataset.from_list(tiny.pairs(8)),
        peft_config=LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear"),
    )
    assert not [name for name, _ in trainer.model.named_parameters() if "lora_" in name and "backbone" not in name]
    with pytest.warns(UserWarning, match="nothing keeps z_c independent"):
        trainer.train()
    trainer.save_model()

    expected = trainer.model.eval()(IDS).logits
    assert not torch.allclose(CardRewardModel.from_pretrained(saved_model("bert"))(IDS).logits, expected, atol=1e-2)
    loaded = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)
    CardScorer(loaded.merge_and_unload(), trainer.processing_class).save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        CardRewardModel.from_pretrained(tmp_path / "merged")(IDS).logits, expected, atol=1e-4, rtol=0
    )
