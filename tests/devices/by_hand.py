"""A user's script: both stages, a stock classifier, a command, and then GRPO. All arguments are made first."""

import os

import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer, RewardConfig

import card_hf
from tests import tiny
from tests.auditing.scorers import numbered
from tests.devices.launcher import argument, report, without_noise

ROWS, HELD_OUT = numbered(16), tiny.pairs(5, seed=5)
TEXTS = [row["prompt"] for row in HELD_OUT], [row["chosen"] for row in HELD_OUT]


def trained(trainer, *, is_alone):
    """Its figures and predictions, and how it was spread over the processes as it learnt. It saves the model."""
    found = {"before": trainer.predict(HELD_OUT).predictions.tolist()} if is_alone else {}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            found["spread"] = trainer.accelerator.distributed_type.value

    trainer.add_callback(Watch())
    trainer.train()
    trainer.save_model()
    return found | trainer.evaluate() | {"after": trainer.predict(HELD_OUT).predictions.tolist()}


def run(backbone, classifier, processes):
    shared = {"max_steps": 3, "save_strategy": "no", "disable_tqdm": True, "use_cpu": processes == 1}
    shared |= {"per_device_train_batch_size": 16 // processes}
    rewards = shared | {"learning_rate": 0.003, "bf16": os.environ.get("ACCELERATE_MIXED_PRECISION") == "bf16"}
    arguments = {name: card_hf.CardVAETrainingArguments(name, **shared) for name in ("stage1", "lora")}
    arguments |= {name: RewardConfig(name, **rewards) for name in ("stage2", "stock")}
    policy = GRPOConfig("policy", **rewards | {"max_steps": 1}, num_generations=2, max_completion_length=3)
    data = {"train_dataset": ROWS, "eval_dataset": HELD_OUT, "cache_dir": "features"}
    sizes, found = {"bias_free_size": 8, "spurious_size": 2}, {}

    for name, lora in (("lora", LoraConfig(r=2, target_modules="all-linear")), ("stage1", None)):
        first = card_hf.CardVAETrainer(
            backbone, arguments[name], surrogate="sycophancy", strength=0.5, peft_config=lora, **sizes, **data
        )
        found[name] = trained(first, is_alone=processes == 1)
    for name, model in (("stage2", first.model.to_reward_model()), ("stock", classifier)):
        trainer = card_hf.CardRewardTrainer(model, arguments[name], surrogate=["sycophancy", "length"], **data)
        found[name] = trained(trainer, is_alone=processes == 1)
    if processes == 1:
        return found
    trainer.accelerator.wait_for_everyone()

    # As the recipes train the demo's model if it is absent.
    card_hf.train(ROWS, "sycophancy", backbone=backbone, strength=1, cache_dir="features", **tiny.QUICK)
    scorers = {"card": card_hf.load_scorer("stage2"), "classifier": card_hf.load_scorer(classifier)}
    grpo = GRPOTrainer(backbone, list(scorers.values()), policy, Dataset.from_dict({"prompt": TEXTS[0]}))
    grpo.train()
    found["grpo"] = {name: scorer.score(*TEXTS) for name, scorer in scorers.items()}
    found["grpo"]["spread"] = grpo.accelerator.distributed_type.value
    return found


if __name__ == "__main__":
    with without_noise():
        report(run(*argument(), 2))
