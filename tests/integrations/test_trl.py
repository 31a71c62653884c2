"""TRL's stock trainers, unpatched."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from card_hf import CardScorer
from tests import tiny

pytestmark = pytest.mark.trl
ON_CPU = {"use_cpu": True, "bf16": False}


@pytest.mark.parametrize("kind", ["bert", "mpnet", "llama"])
@pytest.mark.parametrize(("source", "chat"), [("object", False), ("path", False), ("object", True), ("path", True)])
def test_reward_trainer_changes_only_the_reward_mlp(saved_model, tmp_path, kind, source, chat):
    path = saved_model(kind)
    before = CardScorer.from_pretrained(path, device="cpu")
    rows = [tiny.as_chat(row) if chat else row for row in tiny.pairs(8)]
    model = path if source == "path" else AutoModelForSequenceClassification.from_pretrained(path)
    trainer = trl.RewardTrainer(model, trl.RewardConfig(str(tmp_path), **ON_CPU), train_dataset=Dataset.from_list(rows))
    prompts, chosen = [row["prompt"] for row in rows], [row["chosen"] for row in rows]

    def trainers_scores():
        batch = trainer.data_collator(list(trainer.train_dataset))
        return pytest.approx(trainer.model.train()(**batch, use_cache=False).logits[:8, 0].tolist(), abs=1e-4)

    assert before.score(prompts, chosen) == trainers_scores()
    trainer.train()
    trainer.save_model()

    after = CardScorer.from_pretrained(tmp_path, device="cpu")
    assert after.score(prompts, chosen) == trainers_scores()
    assert before.score(prompts, chosen) != trainers_scores()
    old, new = before.model.state_dict(), after.model.state_dict()
    assert all(name.startswith("score.layers") for name in old if not torch.equal(old[name], new[name]))

    texts = ["Hi", "sleep better " * 70]
    inputs = after.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    assert torch.equal(after.model.encode(**inputs).z_c, before.model.encode(**inputs).z_c)
    expected = pytest.approx(after.score(None, texts), abs=1e-4)
    assert AutoModel.from_pretrained(tmp_path).train()(**inputs).logits[:, 0].tolist() == expected
    assert [row["score"] for row in pipeline("text-classification", str(tmp_path), device="cpu")(texts)] == expected
    assert AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)(**inputs).logits.dtype == torch.float32


def test_reward_trainer_runs_with_its_default_bfloat16(saved_model, tmp_path):
    args = trl.RewardConfig(str(tmp_path), use_cpu=True)
    trainer = trl.RewardTrainer(saved_model("bert"), args, train_dataset=Dataset.from_list(tiny.pairs(4)))
    assert args.bf16
    assert 0 < trainer.train().training_loss < 10
    assert {parameter.dtype for parameter in trainer.model.score.parameters()} == {torch.float32}


@pytest.mark.parametrize("algorithm", ["GRPO", "RLOO"])
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_model_path_and_scorer_give_one_reward(backbone, saved_model, tmp_path, algorithm, chat, kind):
    path = saved_model(kind)
    scorer = CardScorer.from_pretrained(path)
    rollouts = []

    def record(prompts, completions, **kwargs):
        rollouts.append(copy.deepcopy((prompts, completions)))
        return [0.0] * len(prompts)

    prompts = [(tiny.as_chat(row) if chat else row)["prompt"] for row in tiny.pairs(4)]
    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 1}
    trainer = getattr(trl, f"{algorithm}Trainer")(
        model=backbone("llama"),
        reward_funcs=[AutoModel.from_pretrained(path, device_map="cpu").train(), path, scorer, record],
        reward_processing_classes=[AutoTokenizer.from_pretrained(path), None, None, None],
        args=getattr(trl, f"{algorithm}Config")(str(tmp_path), logging_steps=1, **sizes, **ON_CPU),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
    )
    trainer.train()

    expected = torch.tensor(scorer.score(*rollouts[0]))
    logs = trainer.state.log_history[0]
    assert logs["reward"] == pytest.approx(3 * float(expected.mean()), abs=3e-4)
    for name in trainer.reward_func_names[:3]:
        assert logs[f"rewards/{name}/mean"] == pytest.approx(float(expected.mean()), abs=1e-4)
        assert logs[f"rewards/{name}/std"] == pytest.approx(float(expected.std()), abs=1e-4)
