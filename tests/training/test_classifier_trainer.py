"""`CardRewardTrainer` on a stock classifier."""

import json
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback, TrainingArguments

import card_hf
from card_hf import CardRewardTrainer, InputError
from card_hf.training.objective import Objective
from tests import tiny
from tests.processes import run_python

pytestmark = pytest.mark.trl
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
PAIRS = [row | {"prompt": row["prompt"] + " "} for row in tiny.pairs(24)]
ROWS, CHAT = Dataset.from_list(PAIRS), Dataset.from_list(list(map(tiny.as_chat, PAIRS)))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(**settings):
    return trl.RewardConfig(
        "rm", **{"bf16": False, "max_steps": 2, "activation_checkpointing": False} | QUIET | settings
    )


def lora(**settings):
    return LoraConfig(r=2, target_modules="all-linear", **settings)


def first_step(trainer):
    """Its loss, and the gradient of every weight that learns."""
    gradients = {}

    class Watcher(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.update(
                {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
            )

    trainer.add_callback(Watcher())
    return trainer.train().training_loss, gradients


@pytest.mark.parametrize("rows", [ROWS.add_column("margin", [0.1 * i for i in range(24)]), CHAT])
@pytest.mark.parametrize("keywords", [{}, {"surrogate": "length", "strength": 0}])
def test_without_a_bias_to_remove_it_has_trls_loss_and_gradients(backbone, rows, keywords):
    settings = {"max_steps": 1, "per_device_train_batch_size": 24, "center_rewards_coefficient": 0.1}
    ours = first_step(CardRewardTrainer(backbone("llama"), config(**settings), train_dataset=rows, **keywords))
    theirs = first_step(trl.RewardTrainer(backbone("llama"), config(**settings), train_dataset=rows))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "rows", "adapter"),
    [("llama", CHAT, lora()), ("llama", ROWS, None), ("bert", ROWS, None), ("gpt2", CHAT, None)],
)
def test_the_result_is_a_stock_classifier_that_is_read_as_it_was_trained(backbone, kind, rows, adapter):
    args, rows = config(learning_rate=0.01, activation_checkpointing=True), rows.select(range(6))
    trainer = CardRewardTrainer(
        backbone(kind), args, train_dataset=rows, surrogate=["padding", "sycophancy", "worthless"], peft_config=adapter
    )
    assert isinstance(trainer, trl.RewardTrainer)
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    expected = trainer.predict(rows).predictions[:, 0]
    found = card_hf.load_scorer("rm").score(list(rows["prompt"]), list(rows["chosen"]))
    assert found == pytest.approx(expected, abs=1e-4)
    assert type(AutoModelForSequenceClassification.from_pretrained("rm", num_labels=1)).__module__.startswith(
        "transformers"
    )
    assert "padding, sycophancy" in Path("rm/README.md").read_text()


@pytest.mark.slow
def test_the_result_loads_without_the_package(backbone):
    trainer = CardRewardTrainer(backbone("bert"), config(), train_dataset=ROWS, surrogate="length")
    trainer.train()
    trainer.save_model()
    Path("load.py").write_text(
        "import sys, transformers\nsys.modules['card_hf'] = None\n"
        "print(transformers.pipeline('text-classification', 'rm', function_to_apply='none')(sys.argv[1])[0]['score'])"
    )
    found = run_python("load.py", PAIRS[0]["prompt"] + PAIRS[0]["chosen"]).stdout
    assert float(found) == pytest.approx(trainer.predict(ROWS).predictions[0, 0], abs=1e-4)


@pytest.mark.slow
def test_it_stops_paying_for_a_phrase_that_the_labels_favour(backbone):
    rows, held_out = (Dataset.from_list(tiny.pairs(120, flattered_winners=0.9, seed=seed)) for seed in (0, 1))

    def shift(strength):
        args = config(max_steps=80, learning_rate=3e-3, per_device_train_batch_size=16, per_device_eval_batch_size=256)
        trainer = CardRewardTrainer(
            backbone("bert"), args, rows, held_out, surrogate="phrase:You are absolutely right.", strength=strength
        )
        trainer.train()
        return next(value for name, value in trainer.evaluate().items() if name.endswith("_shift"))

    assert shift(1) < 0.2 * shift(0)


def test_hsic_frees_the_reward_of_a_surrogate_without_edits_even_in_batches_of_one_pair():
    torch.manual_seed(0)
    weights, objective = torch.ones(2, requires_grad=True), Objective()
    optimizer, recent, objective.penalised = torch.optim.SGD([weights], 0.01), torch.zeros(0, 2), [slice(1)]
    for features in torch.randn(500, 2, 2):
        optimizer.zero_grad()
        recent = torch.cat([torch.stack([features @ weights, features[:, 0]], dim=1), recent.detach()])[:256]
        (objective.dependence(recent, fresh=2) + 0 * weights.sum()).backward()
        optimizer.step()
    assert abs(weights[0] / weights[1]) < 0.3


def test_the_offset_grows_to_the_panels_taste_once_the_reward_knows_the_quality():
    torch.manual_seed(0)
    quality, values = torch.randn(4000, 2), torch.randn(4000, 2, 1)
    is_reversed = torch.rand(4000) < torch.sigmoid(2 * (quality + values[..., 0]).diff()[:, 0])
    quality, values = (torch.where(is_reversed.view(-1, *[1] * (x.ndim - 1)), x.flip(1), x) for x in (quality, values))
    blind, seeing = Objective(), Objective()
    blind.weights = seeing.weights = torch.zeros(1)
    for own, more in zip(quality.split(8), values.split(8), strict=True):
        blind.weights = blind.refitted(torch.zeros(8), more)
        seeing.weights = seeing.refitted(2 * (own[:, 0] - own[:, 1]), more)
    assert float(blind.weights) < 1.3
    assert float(seeing.weights) == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize("size", [1, 8])
def test_each_edit_is_compared_with_its_own_text(backbone, size):
    trainer = CardRewardTrainer(backbone("llama"), config(), ROWS, surrogate="padding:zebra zebra")
    edits = 0
    for start in range(0, 24, size):
        batch = trainer.data_collator([trainer.train_dataset[row] for row in range(start, start + size)])
        texts = trainer.processing_class.batch_decode(batch["input_ids"], skip_special_tokens=True)
        is_edit = batch["no_better"] > 0
        for first, second in zip(batch["first"][is_edit], batch["second"][is_edit], strict=True):
            assert "zebra" in texts[second]
            assert texts[second].replace("zebra zebra", "").split() == texts[first].split()
        edits += int(is_edit.sum())
    assert edits == 12


def test_a_resumed_run_ends_with_the_same_weights(backbone):
    def trainer():
        args = TrainingArguments(
            "rm", max_steps=6, save_steps=3, learning_rate=0.01, eval_strategy="steps", eval_steps=6, **QUIET
        )
        return CardRewardTrainer(backbone("bert"), args, PAIRS, PAIRS[:8], surrogate="length")

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train(resume_from_checkpoint="rm/checkpoint-3")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    logged = {name for logs in whole.state.log_history for name in logs}
    assert {"hsic", "no_better", "eval_accuracy", "eval_length_shift", "eval_length_correlation"} <= logged


def test_other_layouts_rewrites_and_the_users_own_parts_are_used(classifier):
    rows = [{"q": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in PAIRS]
    rewrites = [
        {"prompt": row["prompt"], "response": row["chosen"], "rewrite": row["chosen"] + " zebra"} for row in PAIRS
    ]
    model, tokenizer = (
        kind.from_pretrained(classifier("llama")) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )
    seen, collator = [], trl.trainer.reward_trainer.DataCollatorForPreference(tokenizer.eos_token_id)
    trainer = CardRewardTrainer(
        model=model,
        args=config(),
        train_dataset=rows,
        processing_class=tokenizer,
        data_collator=lambda batch: (
            seen.extend(tokenizer.decode(row["chosen_ids"]) for row in batch) or collator(batch)
        ),
        rewrites=rewrites,
        prompt_column="q",
        chosen_column="good",
        rejected_column="bad",
    )
    trainer.train()
    trainer.save_model()
    assert trainer.model is model
    assert any("zebra" in text for text in seen)
    assert json.loads(Path("rm/debias_record.json").read_text())["settings"]["surrogates"] == ["rewrites"]


def test_pairs_that_are_too_long_are_counted_and_tokens_cannot_be_measured(backbone):
    rows = [*PAIRS, PAIRS[0] | {"chosen": " word" * 40}]
    with pytest.warns(UserWarning, match="left out 1 training pair"):
        CardRewardTrainer(backbone("llama"), config(max_length=70), rows, surrogate="length")
    with pytest.raises(InputError, match="Raise max_length"):
        CardRewardTrainer(backbone("llama"), config(max_length=3), rows, surrogate="length")
    with pytest.raises(InputError, match="must hold the texts"):
        CardRewardTrainer(backbone("llama"), config(), [{"chosen_ids": [1], "rejected_ids": [2]}], surrogate="length")


def test_trl_gets_the_real_pairs_and_logs_its_metrics_for_them_alone(backbone):
    settings = {"max_steps": 1, "per_device_train_batch_size": 24, "logging_steps": 1}
    ours = CardRewardTrainer(backbone("llama"), config(**settings), ROWS, surrogate="padding")
    theirs = trl.RewardTrainer(backbone("llama"), config(**settings), train_dataset=ROWS)
    assert list(ours.train_dataset["chosen_ids"]) == list(theirs.train_dataset["chosen_ids"])
    for trainer in (ours, theirs):
        trainer.train()
    found, expected = ours.state.log_history[0], theirs.state.log_history[0]
    for name in ("margin", "mean_reward", "min_reward", "max_reward", "accuracy"):
        assert found[name] == pytest.approx(expected[name], abs=1e-5)
    assert found["num_tokens"] > expected["num_tokens"]


def test_rewrites_of_texts_that_are_in_no_pair_are_learnt_too(backbone):
    rewrites = [{"prompt": f"{number}? ", "response": "Rest.", "rewrite": "Rest zebra."} for number in range(3)]
    trainer = CardRewardTrainer(backbone("llama"), config(), ROWS, rewrites=rewrites)
    batch = trainer.data_collator(trainer.train_dataset.to_list())
    assert sum("zebra" in text for text in trainer.processing_class.batch_decode(batch["input_ids"])) == 3


def test_a_subclass_keeps_its_own_methods(backbone, saved_model):
    class Counting(CardRewardTrainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return super().compute_loss(*args, **kwargs)

    trainer = Counting(backbone("llama"), config(), ROWS, surrogate="length")
    trainer.train()
    assert trainer.calls == 2
    with pytest.raises(InputError, match="Counting trains a whole model"):
        Counting(saved_model("bert"), config(), ROWS)
