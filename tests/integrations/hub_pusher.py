"""Pushes in every way there is and loads each result again. The client reads its endpoint on import, hence a script."""

import json
import sys

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, TrainingArguments

import card_hf
from card_hf.commands.main import main

backbone, pairs, *texts = sys.argv[1:]
flags = [
    "--dataset",
    pairs,
    "--backbone",
    backbone,
    "--surrogate",
    "length",
    "--max_steps",
    "2",
    "--vae_max_steps",
    "2",
]
assert main(["train", *flags, "--output_dir", "command", "--push_to_hub", "--hub_private_repo", "true"]) == 0

scorer = card_hf.CardScorer.from_pretrained("command", device="cpu")
scorer.push_to_hub("org/scorer")
scorer.model.push_to_hub("org/stock")
scorer.tokenizer.push_to_hub("org/stock")
scores = dict.fromkeys(["me/command", "org/scorer", "org/stock"], scorer.score(None, texts))

common = {"max_steps": 2, "use_cpu": True, "eval_strategy": "epoch"}
rows = {side: torch.randn(8, scorer.model.config.bias_free_size) for side in ("chosen_z_c", "rejected_z_c")}
args = TrainingArguments("stage2", hub_model_id="org/stage2", learning_rate=0.1, **common)
trainer = card_hf.CardRewardTrainer(scorer.model, args, rows, rows)
trainer.train()
trainer.push_to_hub()
scores["org/stage2"] = scorer.score(None, texts)

for repo, expected in scores.items():
    assert card_hf.CardScorer.from_pretrained(repo, device="cpu").score(None, texts) == expected
    assert type(AutoModel.from_pretrained(repo)) is card_hf.CardRewardModel

vae = card_hf.CardVAE.from_backbone(backbone, bias_free_size=4)
rows = {"input_ids": torch.randint(10, 99, (8, 5)), "surrogates": torch.randn(8, 1)}
args = card_hf.CardVAETrainingArguments("stage1", hub_model_id="org/stage1", **common)
trainer = card_hf.CardVAETrainer(vae, args, rows, rows)
trainer.train()
trainer.push_to_hub()
reloaded = AutoModel.from_pretrained("org/stage1").to_reward_model()
assert torch.equal(reloaded.encode(rows["input_ids"]).z_c, vae.eval().encode(rows["input_ids"]).z_c)

args = TrainingArguments("classifier", hub_model_id="org/classifier", **common)
trainer = card_hf.CardRewardTrainer(backbone, args, pairs, pairs, surrogate="sycophancy")
trainer.train()
trainer.push_to_hub()
expected = trainer.model.eval()(**trainer.processing_class(texts[0], return_tensors="pt")).logits.item()
assert abs(card_hf.load_scorer("org/classifier", device="cpu").score(None, texts[:1])[0] - expected) < 1e-5

source = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1)
source.push_to_hub("org/source")
scorer.tokenizer.push_to_hub("org/source")
settings = {
    "keep_architecture": True,
    "text_pair": True,
    "strength": 1,
    "push_to_hub": True,
    "hub_model_id": "org/kept",
}
kept = card_hf.debias("org/source", pairs, "length", revision="v1", use_cpu=True, **settings).scorer
assert card_hf.load_scorer("org/kept", device="cpu").score(texts, texts) == kept.score(texts, texts)

assert main(["score", "--model", "org/absent", "--input", "responses.jsonl"]) == 2
print(json.dumps(scores))
