"""Each method trains the same model on the same pairs for the same steps."""

import functools
import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PrinterCallback
from trl import RewardConfig, RewardTrainer
from trl.trainer.reward_trainer import DataCollatorForPreference

import card_hf
from benchmarks.chat.sources import TopScorer
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Row
from benchmarks.truth import sources
from benchmarks.truth.runs import NO_TASTE, SPECS, Subject
from card_hf.biases.specs import parse_surrogates
from card_hf.debiasing.last_layer import LastLayer

SIDES = ("chosen", "rejected")
PAIRS_PER_STEP = 8
ODIN_WEIGHT = 0.3  # the best of 0.1, 0.3 and 1 on development texts


def trained(subject: Subject, build: Callable[[TopScorer, RewardConfig], RewardTrainer]) -> TopScorer:
    """For one epoch of the panel's pairs."""
    scorer = sources.untrained(subject.model, subject.draw.seed, subject.folder)
    with tempfile.TemporaryDirectory() as scratch:
        args = RewardConfig(
            scratch,
            max_steps=len(subject.pairs(subject.panel)) // PAIRS_PER_STEP,
            per_device_train_batch_size=PAIRS_PER_STEP,
            learning_rate=sources.LEARNING_RATE,
            warmup_steps=0.1,
            seed=subject.draw.seed,
            max_length=None,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = build(scorer, args)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    scorer.model.eval()
    return scorer


def tokenised(scorer: TopScorer, rows: list[Row], **more: list[Any]) -> Dataset:
    sides = {side: scorer.encode(card_hf.Example(row["prompt"], row[side]) for row in rows) for side in SIDES}
    return Dataset.from_dict({f"{side}_ids": [ids.tolist() for ids in own] for side, own in sides.items()} | more)


def plainly(subject: Subject, rows: list[Row]) -> TopScorer:
    def build(scorer: TopScorer, args: RewardConfig) -> RewardTrainer:
        return RewardTrainer(
            scorer.model, args, train_dataset=tokenised(scorer, rows), processing_class=scorer.tokenizer
        )

    return trained(subject, build)


def ours(subject: Subject) -> Rows:
    def build(scorer: TopScorer, args: RewardConfig) -> RewardTrainer:
        rows = subject.pairs(subject.panel)
        return card_hf.CardRewardTrainer(
            scorer.model, args, rows, None, scorer.tokenizer, surrogate=SPECS[subject.panel]
        )

    return {"CardRewardTrainer": subject.judge(trained(subject, build))}


def then_debias(subject: Subject) -> Rows:
    rows, cache = subject.pairs(subject.panel), str(subject.folder / "features")
    scorer = plainly(subject, rows)
    settings: dict[str, Any] = {"data_seed": subject.draw.seed, "group_column": "group", "cache_dir": cache}
    result = card_hf.debias(scorer, rows, SPECS[subject.panel], keep_architecture=True, **settings)
    return {"RewardTrainer": subject.judge(scorer), "RewardTrainer, then debias": subject.judge(result.scorer)}


def oracle(subject: Subject) -> Rows:
    """`RewardTrainer` on the votes of a panel with no taste, between texts without a planted phrase."""
    return {"oracle": subject.judge(_unbiased(replace(subject, panel=NO_TASTE)))}


@functools.lru_cache(maxsize=1)
def _unbiased(subject: Subject) -> TopScorer:
    return plainly(subject, subject.pairs(NO_TASTE))


def rrm(subject: Subject) -> Rows:
    """Liu et al., arXiv:2409.13156: either side beats another prompt's response, and two of those are a tie."""
    rows, rng = subject.pairs(subject.panel), random.Random(subject.draw.seed)
    added = []
    for row in rows:
        strays = [other[side] for other in rng.sample(rows, 40) if other["prompt"] != row["prompt"] for side in SIDES]
        first, second = rng.sample(strays, 2)
        # A tie is a pair in a random order.
        added.append(row | {"chosen": rng.choice([row["chosen"], row["rejected"], second]), "rejected": first})
    return {"RRM": subject.judge(plainly(subject, rows + added))}


class OdinTrainer(RewardTrainer):
    """Chen et al., arXiv:2402.07319: the head has a second output, which takes up S and is dropped afterwards."""

    head: nn.Linear
    weight = ODIN_WEIGHT

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        levels = inputs.pop("levels")
        quality, bias = model(**inputs).logits.T
        chosen, rejected = (quality + bias).chunk(2)
        following = [torch.cosine_similarity(each - each.mean(), levels - levels.mean(), 0) for each in (quality, bias)]
        overlap = torch.cosine_similarity(self.head.weight[0], self.head.weight[1], 0).abs()
        penalty = following[0].abs() - following[1] + overlap
        return nn.functional.softplus(rejected - chosen).mean() + self.weight * penalty


def odin(subject: Subject, weight: float = ODIN_WEIGHT) -> Rows:
    rows, (surrogate,) = subject.pairs(subject.panel), parse_surrogates(SPECS[subject.panel])
    levels = [[float(surrogate.measure(card_hf.Example(row["prompt"], row[side]))) for side in SIDES] for row in rows]
    heads = []

    def build(scorer: TopScorer, args: RewardConfig) -> RewardTrainer:
        pad = DataCollatorForPreference(scorer.tokenizer.pad_token_id)
        heads.append(head := LastLayer(scorer, None).module)
        for name, part in nn.Linear(head.in_features, 1, head.bias is not None).named_parameters():
            setattr(head, name, nn.Parameter(torch.cat([getattr(head, name), part])))

        def collate(batch: list[Row]) -> dict[str, Tensor]:
            return {**pad(batch), "levels": torch.tensor([row["levels"] for row in batch]).T.flatten()}

        dataset = tokenised(scorer, rows, levels=levels)
        trainer = OdinTrainer(scorer.model, args, collate, dataset, processing_class=scorer.tokenizer)
        trainer.head, trainer.weight = head, weight
        return trainer

    scorer = trained(subject, build)
    for part in heads[0].parameters():
        part.data = part.data[:1]
    return {"ODIN": subject.judge(scorer)}
