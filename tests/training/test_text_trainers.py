"""The two stages as a TRL user would write them, on text."""

import json
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, TrainingArguments, default_data_collator
from trl.trainer.reward_trainer import DataCollatorForPreference

import card_hf
from card_hf import CardRewardModel, CardRewardTrainer, CardVAE, CardVAETrainer, CardVAETrainingArguments, InputError
from card_hf.data.examples import Example
from card_hf.features.cache import CachedFeatures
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


@pytest.mark.slow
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


@pytest.mark.parametrize(("kind", "surrogate"), [("bert", "length"), ("llama", "sycophancy"), ("bert", "auto")])
def test_the_two_stages_read_each_text_once(backbone, monkeypatch, kind, surrogate):
    read, write = [], CachedFeatures._write
    monkeypatch.setattr(CachedFeatures, "_write", lambda *args: read.extend(args[1]) or write(*args))
    first = stage_one(backbone(kind), surrogate=surrogate, eval_dataset=HELD_OUT)
    first.train()
    by_stage_one = len(read)
    CardRewardTrainer(first.model.to_reward_model(), reward_config(), ROWS, HELD_OUT, surrogate=surrogate).train()
    assert by_stage_one > len(ROWS)
    assert len(read) == len(set(read))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (1e-3, 128, 300, 5)),
        ({"learning_rate": 0.01}, (0.01, 8, 300, 0.5)),
        ({"max_steps": 600}, (1e-3, 128, 600, 2.5)),
        ({"num_train_epochs": 1, "weight_decay": 0.1}, (1e-3, 128, -1, 0.1)),
    ],
)
def test_stage_two_fills_in_what_its_arguments_leave_open(saved_model, given, expected):
    own = reward_config(**{"max_steps": -1} | given)
    args = CardRewardTrainer(saved_model("bert"), own, ROWS).args
    assert (args.learning_rate, args.per_device_train_batch_size, args.max_steps, args.weight_decay) == expected
    assert own.weight_decay == given.get("weight_decay", 0)


@pytest.mark.parametrize("surrogate", [None, "sycophancy"])
def test_stage_two_ends_with_a_verdict_or_says_that_it_has_none(saved_model, capsys, surrogate):
    def run(held_out):
        args = reward_config(logging_steps=1)
        trainer = CardRewardTrainer(saved_model("bert"), args, ROWS, held_out, surrogate=surrogate)
        trainer.train()
        trainer.create_model_card()
        return trainer, capsys.readouterr().out, Path("card-rm/README.md").read_text()

    trainer, screen, card = run(None)
    assert "Nothing was held out" in screen
    assert "nothing here shows whether the model works" in card
    logs = trainer.state.log_history[1]
    texts = [(row["prompt"], row[side]) for row in ROWS for side in ("chosen", "rejected")]
    assert {"margin", "mean_reward"} < logs.keys()
    assert logs["num_tokens"] == 2 * sum(len(trainer.reader.token_ids([Example(*text)])[0]) for text in texts)

    trainer, screen, card = run(HELD_OUT)
    scorer = card_hf.CardScorer(trainer.model, trainer.processing_class)
    leads = torch.tensor(scorer.score(PROMPTS, RESPONSES)) - torch.tensor(
        scorer.score(PROMPTS, HELD_OUT["rejected"][:])
    )
    sentence = f"Accuracy on 12 held-out pairs: {(leads > 0).float().mean():.2f}."
    assert all(sentence in each and "sycophancy" in each for each in (screen, card))
    assert "Nothing was held out" not in screen


def test_pairs_that_stage_two_has_learnt_are_no_part_of_its_verdict(saved_model, capsys):
    def screen_for(held_out):
        CardRewardTrainer(saved_model("bert"), reward_config(), ROWS, held_out).train()
        return capsys.readouterr().out

    assert "Nothing was held out" in screen_for(ROWS)
    screen = screen_for([*HELD_OUT, *list(ROWS)[:5]])
    assert "Accuracy on 12 held-out pairs" in screen
    assert "Left out 5 pairs of eval_dataset that it was trained on." in screen


def test_a_verdict_leaves_the_record_of_what_stage_one_removed(backbone):
    model = stage_one(backbone("bert")).model.to_reward_model()
    CardRewardTrainer(model, reward_config(), ROWS, HELD_OUT).train()
    assert model.config.training_summary["settings"] == {"surrogates": ["sycophancy"]}
    assert model.config.training_summary["results"]["counts"]["validation pairs"] == len(HELD_OUT)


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
