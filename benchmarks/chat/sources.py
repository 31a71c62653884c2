"""The reward models to debias: SmolLM2-135M-Instruct, its top layers trained by TRL's stock `RewardTrainer`."""

import functools
import random
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, set_seed
from trl import RewardConfig, RewardTrainer

from benchmarks.chat.splits import token_ids
from benchmarks.chat.trunk import top_layers, trunk_of
from benchmarks.tasks.task import Row
from card_hf import Example
from card_hf.scoring.model_scorer import ModelScorer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_PAIRS = 2400
LEARNING_RATE = 3e-4


class TopScorer(ModelScorer):
    """Hands the lower layers all new texts at once, so that they share their prompts."""

    def encode(self, examples: Iterable[Example], counts: Counter[str] | None = None) -> list[Tensor]:
        token_ids = super().encode(examples, counts)
        trunk_of(self.model).prefetch(tuple(ids.tolist()) for ids in token_ids)
        return token_ids


@dataclass(frozen=True)
class Sources:
    """Keeps each source's weights, and the lower layers' states for every text, in `folder`."""

    folder: Path
    model_id: str = MODEL

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.model_id)

    def get(self, name: str, rows: list[Row], epochs: int) -> PreTrainedModel:
        set_seed(0)
        model, weights = top_layers(self.model_id, self.folder / "trunk"), self.folder / f"{name}.safetensors"
        if weights.exists():
            model.load_state_dict(load_file(weights))
        else:
            sample = random.Random(0).sample(rows, min(len(rows), MOST_PAIRS))
            self.train(model, sample, num_train_epochs=epochs, learning_rate=LEARNING_RATE)
            save_file(model.state_dict(), weights)
        return model.eval()

    def prefetch(self, model: PreTrainedModel, rows: list[Row]) -> None:
        trunk_of(model).prefetch(token_ids(rows, self.tokenizer))

    def train(self, model: PreTrainedModel, rows: list[Row], **settings: Any) -> None:
        self.prefetch(model, rows)
        quiet = {"save_strategy": "no", "report_to": "none", "logging_strategy": "no"}
        with tempfile.TemporaryDirectory() as scratch:
            args = RewardConfig(scratch, use_cpu=True, bf16=False, gradient_checkpointing=False, **quiet | settings)
            trainer = RewardTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=self.tokenizer)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        model.eval()
