"""Training beside TRL's stock `RewardTrainer`, a second run beside the first, and many pairs beside few."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertModel, PrinterCallback
from trl import RewardConfig, RewardTrainer

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.speed.scoring import TIME, WINDOW, seconds
from benchmarks.tasks.task import Row
from card_hf.biases.specs import SurrogateSpec

PAIR_COUNTS = (10_000, 100_000)
NEW_SHARDS, PEAK = "new cache files", "peak memory in MiB"
COMMAND = "import sys; from card_hf.commands.main import main; assert main(sys.argv[1:]) == 0"


def training(
    backbone: str, pairs: list[Row], surrogate: SurrogateSpec, other_surrogate: SurrogateSpec, dtype: str
) -> Rows:
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {"backbone": backbone, "dtype": dtype, "cache_dir": scratch, "disable_tqdm": True}

        def card(spec: SurrogateSpec, seed: int) -> dict[str, float]:
            before = len(list(Path(scratch).rglob("*.safetensors")))
            taken = seconds(lambda: card_hf.train(pairs, spec, seed=seed, **settings))
            return {"seconds": taken, NEW_SHARDS: len(list(Path(scratch).rglob("*.safetensors"))) - before}

        rows: Rows = {
            "card, cold cache": card(surrogate, 0),
            "card, another seed": card(surrogate, 1),
            "card, another surrogate": card(other_surrogate, 0),
            "RewardTrainer, frozen, 3 epochs": {"seconds": seconds(_stock, backbone, pairs, dtype, scratch)},
        }
    return {name: row | {TIME: row["seconds"] / rows["card, cold cache"]["seconds"]} for name, row in rows.items()}


def _stock(backbone: str, pairs: list[Row], dtype: str, output_dir: str) -> None:
    """It drops the pairs that exceed the window, which spares it work."""
    model = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1, dtype=dtype)
    model.base_model.requires_grad_(False)
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = RewardConfig(
        output_dir, num_train_epochs=3, max_length=WINDOW, bf16=False, gradient_checkpointing=False, **quiet
    )
    tokenizer = AutoTokenizer.from_pretrained(backbone, eos_token="[SEP]")
    trainer = RewardTrainer(model, args, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def scale(tokenizer_id: str, texts: list[str]) -> Rows:
    """The whole command in a process of its own, with a tiny random backbone and pairs of random `texts`."""
    rows: Rows = {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_id)
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        for part in (tokenizer, BertModel(BertConfig(vocab_size=len(tokenizer), **sizes))):
            part.save_pretrained(f"{scratch}/backbone")
        for count in PAIR_COUNTS:
            rng, stem = random.Random(0), f"{scratch}/{count}"
            with open(f"{stem}.jsonl", "w", encoding="utf-8") as file:
                for index in range(count):
                    chosen, rejected = rng.sample(texts, 2)
                    print(json.dumps({"prompt": f"Review {index}:", "chosen": chosen, "rejected": rejected}), file=file)
            flags = [
                f"--dataset={stem}.jsonl",
                f"--output_dir={stem}",
                f"--cache_dir={stem}-cache",
                "--surrogate=length",
            ]
            rows[f"{count:,} pairs"] = measured(["train", *flags, f"--backbone={scratch}/backbone", "--disable_tqdm"])
    few = rows[f"{PAIR_COUNTS[0]:,} pairs"]
    return {
        name: row | {f"{figure}, relative": row[figure] / few[figure] for figure in row} for name, row in rows.items()
    }


def measured(arguments: list[str], program: str = COMMAND) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r") as status:
        # Linux's own high-water mark. That of `getrusage` would start from this process's.
        program += f"\nopen({status.name!r}, 'w').write(open('/proc/self/status').read())"
        command = [sys.executable, "-c", program, *arguments]
        taken = seconds(lambda: subprocess.run(command, check=True, stdout=sys.stderr))
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return {"seconds": taken, PEAK: peak / 1024}
