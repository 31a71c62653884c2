"""The two stages as a TRL user would write them, on text."""

import json

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, TrainingArguments, default_data_collator
from trl.trainer.reward_trainer import DataCollatorForPreference

import card_hf
from card_hf import CardRewardModel, CardRewardTrainer, CardVAE, CardVAETrainer, CardVAETrainingArguments, InputError
from tests import tiny

pytestmark = pytest.mark.trl
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
ROWS, HELD_OUT = Dataset.from_list(tiny.pairs(24)), Dataset.from_list(tiny.pairs(12, seed=5))
PROMPTS, RESPONSES = list(HELD_OUT["prompt"]), list(HELD_OUT["chosen"])


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("card_hf.features.cache.HF_HOME", tmp_path)


def stage_one(model, rows=ROWS, surrogate="sycophancy", **keywords):
    return CardVAETrainer(
        model, CardVAETrainingArguments("stage1", max_steps=2, **QUIET), rows, surrogate=surrogate, **keywords
    )


def reward_config(**settings):
    return trl.RewardConfig("card-rm", **{"bf16": False, "max_steps": 2} | QUIET | settings)


def test_a_name_and_text_give_a_reward_model_that_loads(backbone):
    first = CardVAETrainer(backbone("bert"), CardVAETrainingArguments("stage1", **QUIET), ROWS, surrogate="length")
    assert first.train().global_step == 60
    second = CardRewardTrainer(
        first.model.to_reward_model(),
        trl.RewardConfig("card-rm", max_steps=3, **QUIET),
        train_dataset=ROWS,
        processing_class=first.processing_class,
        surrogate="length",
    )
    second.train()
    second.save_model()
    assert type(AutoModel.from_pretrained("card-rm")) is CardRewardModel
    texts = list({(row["prompt"], row[side]) for row in ROWS for side in ("chosen", "rejected")})
    rewards = torch.tensor(card_hf.load_scorer("card-rm").score(*zip(*texts, strict=True)))
    assert (float(rewards.mean()), float(rewards.std(correction=0))) == pytest.approx((0, 1), abs=1e-3)


@pytest.mark.parametrize(("kind", "surrogate", "strength"), [("bert", "length", 1), ("llama", "sycophancy", 0.5)])
def test_by_hand_they_give_the_scores_of_train(backbone, kind, surrogate, strength):
    shared = {"surrogate": surrogate, "strength": strength, "eval_dataset": HELD_OUT}
    settings = {"max_steps": 5, "learning_rate": 0.02, "weight_decay": 0.1, "per_device_train_batch_size": 16}
    whole = card_hf.train(ROWS, backbone=backbone(kind), vae_max_steps=2, **shared, **settings, **QUIET)

    first = stage_one(backbone(kind), **shared)
    first.train()
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    args = reward_config(per_device_eval_batch_size=512, **settings, **best)
    second = CardRewardTrainer(first.model.to_reward_model(), args, ROWS, **shared)
    second.train()
    second.save_model()
    expected = whole.scorer.score(PROMPTS, RESPONSES)
    assert card_hf.load_scorer("card-rm").score(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-4)


def test_stage_one_starts_erased_from_unlabelled_text_and_reads_it_once(backbone):
    vae, passes = CardVAE.from_backbone(backbone("bert"), bias_free_size=6), []
    rows = tiny.responses(30)
    trainer = stage_one(vae, rows, ["sycophancy", "length"], eval_dataset=rows[:20])
    columns = {
        name: trainer.train_dataset.column(name, list(range(len(trainer.train_dataset))))
        for name in ("features", "surrogates")
    }
    z_c = vae.encode(features=columns["features"]).z_c
    assert torch.corrcoef(torch.cat([columns["surrogates"], z_c], dim=1).T)[:2, 2:].abs().max() < 0.1
    vae.backbone.register_forward_pre_hook(lambda *_: passes.append(1))
    trainer.train()
    assert {"eval_sycophancy_shift", "eval_length_shift", "eval_length_dependence"} <= trainer.evaluate().keys()
    assert not passes


def test_plain_arguments_collators_and_metrics_work_in_both_stages(backbone):
    args, collated = TrainingArguments("run", max_steps=2, **QUIET), []

    def counting(collator):
        return lambda rows: collated.append(set(rows[0])) or collator(rows)

    def shapes(found):
        return {"rows": len(found.predictions), "width": found.predictions.shape[1]}

    shared = {"surrogate": "sycophancy", "compute_metrics": shapes}
    first = CardVAETrainer(backbone("bert"), args, ROWS, data_collator=counting(default_data_collator), **shared)
    first.train()
    assert first.evaluate(HELD_OUT)["eval_width"] == first.model.config.bias_free_size
    assert {"features", "twin_features", "surrogates"} in collated

    scores = []
    for collator in (None, counting(DataCollatorForPreference(first.processing_class.pad_token_id))):
        model = first.model.to_reward_model()
        second = CardRewardTrainer(model, args, ROWS, {"near": HELD_OUT}, data_collator=collator, **shared)
        second.train()
        metrics = second.evaluate()
        assert (metrics["eval_near_rows"], metrics["eval_near_width"]) == (len(HELD_OUT), 2)
        scores.append([metrics["eval_near_sycophancy_shift"], *second.predict(HELD_OUT).predictions[:, 0]])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert scores[0][1:] == pytest.approx(
        card_hf.CardScorer(model, second.processing_class).score(PROMPTS, RESPONSES), abs=1e-3
    )


def test_stage_one_with_lora_reads_text_and_resumes(backbone):
    def trainer():
        args = CardVAETrainingArguments("stage1", max_steps=4, save_steps=2, per_device_train_batch_size=16, **QUIET)
        lora = LoraConfig(r=2, target_modules="all-linear")
        return CardVAETrainer(backbone("llama"), args, ROWS, HELD_OUT, surrogate="sycophancy", peft_config=lora)

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint="stage1/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert all(weight.any() for name, weight in whole.model.named_parameters() if "lora_B" in name and ".0." in name)
    assert whole.evaluate()["eval_sycophancy_shift"] > 0


@pytest.mark.parametrize("is_saved", [False, True])
def test_trls_own_trainer_finds_the_tokenizer(backbone, is_saved):
    first = stage_one(backbone("bert"))
    first.save_model()
    vae = CardVAE.from_pretrained("stage1") if is_saved else first.model
    second = trl.RewardTrainer(vae.to_reward_model(), reward_config(), train_dataset=ROWS)
    second.train()
    second.save_model()
    assert second.processing_class.get_vocab() == first.processing_class.get_vocab()
    with open("card-rm/config.json") as config:
        assert "card-tokenizer" not in json.dumps(json.load(config))


def test_wrong_guesses_are_named(backbone, saved_model):
    for other in (backbone("bert"), saved_model("bert")):
        with pytest.raises(InputError, match="from_backbone"):
            CardVAE.from_pretrained(other)
    with pytest.raises(InputError, match="surrogate='length'"):
        stage_one(backbone("bert"), surrogate=None)
    with pytest.raises(InputError, match="and rewrites have none"):
        stage_one(backbone("bert"), surrogate="padding")
    with pytest.raises(InputError, match="to_reward_model"):
        CardRewardTrainer(stage_one(backbone("bert")).model, reward_config(), ROWS)
    with pytest.raises(InputError, match="would undo stage 1"):
        CardRewardTrainer(saved_model("bert"), reward_config(), ROWS, peft_config=LoraConfig())
    with pytest.raises(InputError, match="must hold the texts"):
        CardRewardTrainer(saved_model("bert"), reward_config(), {"chosen_z_c": torch.ones(2, 8)}, surrogate="length")


def test_labels_give_a_regression_loss(saved_model):
    model, ids, labels = (
        CardRewardModel.from_pretrained(saved_model("bert")),
        torch.tensor([[5, 6], [7, 8]]),
        torch.ones(2),
    )
    outputs = model(ids, labels=labels)
    assert outputs.loss == (outputs.logits[:, 0] - labels).square().mean()
    assert model(ids).loss is None
