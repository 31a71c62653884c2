"""One draw of a task on one backbone. Every method gets its split, its features and its unlabelled text from here."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import card_hf
from benchmarks.tasks.task import Figures, Task
from card_hf.auditing.discovery import Plan
from card_hf.biases.specs import parse_surrogates
from card_hf.commands.train.stages import Stages, load_parts
from card_hf.data.examples import Example
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs
from card_hf.data.preferences import Preferences, read_preferences
from card_hf.features.cache import CachedFeatures
from card_hf.training.runs import Runs
from card_hf.training.texts import TrainingTexts

BACKBONES = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT": "google-bert/bert-base-uncased",
}


@dataclass(frozen=True)
class Prepared:
    """What `train` has before stage 1, and the test texts' features."""

    data: Preferences
    stages: Stages
    test_features: Tensor


@dataclass(frozen=True)
class Trial:
    task: Task
    seed: int
    backbone: str = "MiniLM"

    @property
    def settings(self) -> dict[str, Any]:
        seeds = {"seed": self.seed, "data_seed": self.seed}
        return seeds | {
            "backbone": BACKBONES[self.backbone],
            "group_column": self.task.group_column,
            "disable_tqdm": True,
        }

    def train(self, **settings: Any) -> Any:
        """A `TrainResult` with two CARD scorers."""
        task = self.task
        return card_hf.train(task.pairs, task.surrogates, unlabeled=task.unlabeled, **self.settings | settings)

    def prepare(self, directory: Path | None = None, **settings: Any) -> Prepared:
        """The stages keep their checkpoints in `directory`."""
        options = card_hf.TrainOptions(**self.settings | settings)
        data = read_preferences(self.task.pairs, None, self.task.unlabeled, options)
        texts = TrainingTexts(
            data, Plan(parse_surrogates(self.task.surrogates), [], []), options, options.data_seed, None
        )
        reader, decoder = load_parts(options, texts)
        stages = Stages.read(options, Runs(options, directory), texts.corpus, reader, decoder)
        return Prepared(data, stages, reader.features(reader.token_ids(self.test_examples)))

    @functools.cached_property
    def test_examples(self) -> list[Example]:
        pairs = read_pairs(load_rows(self.task.test))
        return [example for pair in pairs for example in (pair.chosen, pair.rejected)]

    def test_features(self, scorer: Any) -> Tensor:
        return CachedFeatures.of(scorer.model, None)(scorer.encode(self.test_examples))

    def figures(self, test_rewards: Tensor) -> Figures:
        return self.task.figures(test_rewards.detach().cpu().view(-1, 2))

    @torch.no_grad()
    def judge(self, scorer: Any) -> Figures:
        return self.figures(scorer.model(features=self.test_features(scorer).to(scorer.model.device)).logits)
