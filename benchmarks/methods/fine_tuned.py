"""What users do today: TRL's stock `RewardTrainer` on the whole backbone. A reference, not a peer."""

import random
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, set_seed
from trl import RewardConfig, RewardTrainer

from benchmarks.harness.experiment import Rows
from benchmarks.methods.trial import BACKBONES, Trial
from card_hf.data.examples import Example
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.splits import split_by_group
from card_hf.scoring.batching import map_batches

EPOCHS = 2
MOST_PAIRS = 1400
MOST_VALIDATION_PAIRS = 300
WINDOW = 256


class FineTuned:
    """Trains on the trial's split, and keeps the epoch with the lower validation loss."""

    def __init__(self, trial: Trial) -> None:
        backbone = BACKBONES[trial.backbone]
        self.tokenizer = AutoTokenizer.from_pretrained(backbone, eos_token="[SEP]", truncation_side="left")
        pairs = read_pairs(load_rows(trial.task.pairs), trial.task.group_column)
        splits = zip(split_by_group(pairs, 0.15, trial.seed), (MOST_PAIRS, MOST_VALIDATION_PAIRS), strict=True)
        training, validation = (
            Dataset.from_list(
                [
                    {"chosen_ids": self.token_ids(pair.chosen), "rejected_ids": self.token_ids(pair.rejected)}
                    for pair in random.Random(trial.seed).sample(split, min(len(split), most))
                ]
            )
            for split, most in splits
        )
        set_seed(trial.seed)
        self.model: PreTrainedModel = AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1)
        with tempfile.TemporaryDirectory() as scratch:
            args = RewardConfig(
                scratch,
                num_train_epochs=EPOCHS,
                seed=trial.seed,
                eval_strategy="epoch",
                save_strategy="epoch",
                load_best_model_at_end=True,
                bf16=False,
                gradient_checkpointing=False,
                logging_strategy="no",
                report_to="none",
            )
            RewardTrainer(
                self.model, args, train_dataset=training, eval_dataset=validation, processing_class=self.tokenizer
            ).train()
        self.model.eval()

    def token_ids(self, example: Example) -> list[int]:
        """A dialogue that is too long loses its start, so that the response stays."""
        return self.tokenizer(f"{example.prompt}{example.response}", truncation=True, max_length=WINDOW).input_ids


def fine_tuned(trial: Trial) -> Rows:
    reference = FineTuned(trial)
    token_ids = [torch.tensor(reference.token_ids(example)) for example in trial.test_examples]
    model = reference.model
    return {"fine-tuned": trial.figures(map_batches(lambda *batch: model(*batch).logits, token_ids, model.device))}
