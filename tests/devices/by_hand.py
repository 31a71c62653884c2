"""Run the trainers as a user's script would, and save each result's rewards."""

import json
import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from trl import RewardConfig

import card_hf
from tests import tiny
from tests.devices.sharded import treat_the_cpu_as_gpus

ROWS, HELD_OUT = tiny.pairs(21), tiny.pairs(9, seed=5)


def run(backbone, batch_size):
    shared = {"max_steps": 3, "save_strategy": "no", "per_device_train_batch_size": batch_size, "disable_tqdm": True}
    data = {"train_dataset": ROWS, "eval_dataset": HELD_OUT, "cache_dir": "features"}
    first = card_hf.CardVAETrainer(
        backbone,
        card_hf.CardVAETrainingArguments("stage1", **shared),
        surrogate="sycophancy",
        strength=0.5,
        peft_config=LoraConfig(r=2, target_modules="all-linear"),
        **data,
    )
    first.train()
    found = {"stage1": first.evaluate()}
    for name, model in (("stage2", first.model.to_reward_model()), ("stock", backbone)):
        args = RewardConfig(name, bf16=False, learning_rate=0.01, **shared)
        trainer = card_hf.CardRewardTrainer(model, args, surrogate=["sycophancy", "length"], **data)
        trainer.train()
        found[name] = trainer.evaluate() | {"rewards": trainer.predict(HELD_OUT).predictions[:, 0].tolist()}
        trainer.save_model()
    return found


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        treat_the_cpu_as_gpus()
    Path(f"found{os.environ['RANK']}.json").write_text(json.dumps(run(sys.argv[1], 4)))
