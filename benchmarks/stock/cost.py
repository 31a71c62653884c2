"""The time of a training step with `padding`, beside `RewardTrainer`'s on the same whole model and pairs."""

import tempfile
import time
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import RewardConfig, RewardTrainer

from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Row
from card_hf import CardRewardTrainer

RATIO = "time of a step beside RewardTrainer's"


class Clock(TrainerCallback):
    """Counts this process's own time, batches included, so that other work on the machine matters little."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.process_time()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.process_time() - self.start


def step_time(model: str, rows: list[Row], steps: int, seed: int, lora: LoraConfig | None) -> Rows:
    """Both go through `steps` batches of the same pairs once."""
    dataset, seconds = Dataset.from_list(rows[: 8 * steps]), {}
    trainers: dict[Any, dict[str, str]] = {RewardTrainer: {}, CardRewardTrainer: {"surrogate": "padding"}}
    for kind, keywords in trainers.items():
        tokenizer, clock = AutoTokenizer.from_pretrained(model), Clock()
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
        with tempfile.TemporaryDirectory() as scratch:
            quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False}
            args = RewardConfig(scratch, num_train_epochs=1, seed=seed, activation_checkpointing=False, **quiet)
            given = {"processing_class": tokenizer, "callbacks": [clock], "peft_config": lora}
            trainer = kind(model, args, train_dataset=dataset, **given, **keywords)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        seconds[kind.__name__] = clock.seconds / steps
    return {name: {"seconds": own, RATIO: own / seconds["RewardTrainer"]} for name, own in seconds.items()}
