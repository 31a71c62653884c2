"""What training costs, in processor time: a step beside `RewardTrainer`'s, and the two stages beside one pass."""

import os
import tempfile
from pathlib import Path
from typing import Any

import pandas
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import RewardConfig, RewardTrainer

from benchmarks.harness.experiment import Results, Rows, flags
from benchmarks.harness.tables import block_table
from benchmarks.tasks.task import Row
from card_hf import CardRewardTrainer, CardVAETrainer, CardVAETrainingArguments, load_scorer
from card_hf.training.methods import MINILM

CHAT_MODEL, STEPS, PAIRS_PER_STEP = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 4
TWO_STAGES = {f"{pairs} pairs": pairs for pairs in (300, 800)}
QUIET: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
SECONDS, RATIO, PROMPT_SHARE = "seconds", "ratio", "prompt's share of the text"


def _now() -> float:
    """Without the kernel's time, which would charge whoever runs first for the process's new memory."""
    return os.times().user


class Clock(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = _now()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = _now() - self.start


def prompt_share(row: Row) -> float:
    prompt, chosen, rejected = (sum(len(turn["content"]) for turn in row[n]) for n in ("prompt", "chosen", "rejected"))
    return prompt / (prompt + (chosen + rejected) / 2)


def step_time(rows: list[Row], seed: int) -> Rows:
    """Both go through the same pairs once, with LoRA on all layers."""
    seconds = {}
    trainers = [(RewardTrainer, {}), (CardRewardTrainer, {"surrogate": "padding"})]
    for kind, keywords in reversed(trainers) if seed % 2 else trainers:
        clock, lora = Clock(), LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
        with tempfile.TemporaryDirectory() as scratch:
            pace = {"num_train_epochs": 1, "per_device_train_batch_size": PAIRS_PER_STEP, "seed": seed}
            args = RewardConfig(scratch, bf16=False, activation_checkpointing=False, **pace, **QUIET)
            given = {"train_dataset": Dataset.from_list(rows), "callbacks": [clock], "peft_config": lora}
            trainer = kind(CHAT_MODEL, args, **given, **keywords)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        seconds[kind.__name__] = clock.seconds / STEPS
    share = sum(map(prompt_share, rows)) / len(rows)
    return {
        name: {SECONDS: own, RATIO: own / seconds["RewardTrainer"], PROMPT_SHARE: share}
        for name, own in seconds.items()
    }


def two_stages(rows: list[Row], seed: int) -> Rows:
    """From the backbone's name to the saved model, with an empty cache. Then that model scores the same texts."""
    with tempfile.TemporaryDirectory() as scratch:
        given: dict[str, Any] = {"surrogate": "sycophancy", "cache_dir": f"{scratch}/cache"}
        start = _now()
        first = CardVAETrainer(MINILM, CardVAETrainingArguments(scratch, seed=seed, **QUIET), rows, **given)
        first.train()
        args = RewardConfig(f"{scratch}/rm", seed=seed, bf16=False, **QUIET)
        second = CardRewardTrainer(first.model.to_reward_model(), args, rows, **given)
        second.train()
        second.save_model()
        both, start = _now() - start, _now()
        assert second.texts is not None
        load_scorer(f"{scratch}/rm").score_examples(second.texts.corpus.examples)
        one_pass = _now() - start
    return {
        name: {SECONDS: own, RATIO: own / one_pass} for name, own in {"one pass": one_pass, "both stages": both}.items()
    }


def _rows(path: Path) -> list[Row]:
    return list(pandas.read_json(path, lines=True, dtype=False).to_dict("records"))


def main() -> None:
    parser = flags(__doc__)
    parser.set_defaults(seeds=3)
    args = parser.parse_args()
    results, count = Results(args.output_dir, "steps"), STEPS * PAIRS_PER_STEP
    chats = [{n: row[n] for n in ("prompt", "chosen", "rejected")} for row in _rows(args.data / "rmb_helpful.jsonl.gz")]
    long_prompts = [row for row in chats if prompt_share(row) > 0.5 and len(str(row)) < 1000]
    for block, pairs in TWO_STAGES.items():
        results.run(block, 0, two_stages, _rows(args.data / "hh_helpful.jsonl.gz")[:pairs], 0)
    for seed in range(args.seeds):
        results.run("a step", seed, step_time, long_prompts[seed :: len(long_prompts) // count][:count], seed)
    results.report([block_table(results, block, (SECONDS, RATIO, PROMPT_SHARE)) for block in ("a step", *TWO_STAGES)])


if __name__ == "__main__":
    main()
