"""The tokens that a model computes at an accelerator's batch size. They are counted as they reach a tiny model."""

import math
import random
from contextlib import AbstractContextManager
from unittest.mock import patch

import torch
from torch import Tensor

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Row
from card_hf.biases.specs import AUDITED, parse_surrogates
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.preferences import read_preferences
from card_hf.model.windows import ACCELERATOR_TOKENS_PER_BATCH
from card_hf.scoring import batching
from card_hf.scoring.batching import plan_batches
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.tree import sorted_by_start

PAIRS, EDITED_PAIRS, PROMPTS, ROLLOUTS = 500, 100, 8, 8
DISTINCT, UNSHARED = "beside the distinct tokens", "beside not sharing"


def planned_for_an_accelerator() -> AbstractContextManager[object]:
    """On a CPU, trees are kept short for the sake of its cache."""
    return patch.object(batching, "CPU_DOUBLING_WIDTH", math.inf)


def computed_tokens(model: str, chats: list[Row]) -> Rows:
    scorer = card_hf.load_scorer(model, max_batch_tokens=ACCELERATOR_TOKENS_PER_BATCH)
    assert isinstance(scorer, ModelScorer)
    rows = random.Random(0).sample(chats, PAIRS)
    data = read_preferences(rows[:EDITED_PAIRS], None, None, card_hf.TrainOptions())
    loads = {
        "pairs": [card_hf.Example(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")],
        "8 rollouts of 8 prompts": [
            card_hf.Example(rows[index // ROLLOUTS]["prompt"], row["chosen"])
            for index, row in enumerate(rows[: PROMPTS * ROLLOUTS])
        ],
        "an audit's edits": list(build_corpus(data, parse_surrogates(AUDITED), Purpose.AUDIT, 0).examples),
    }
    scorer.score_examples(loads["pairs"][:2])
    counts: list[int] = []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    found: Rows = {}
    for name, examples in loads.items():
        encoded = scorer.encode(examples)
        texts: list[Tensor] = list({ids.numpy().tobytes(): ids for ids in encoded}.values())
        counts.clear()
        with planned_for_an_accelerator():
            scorer.read(texts)
        distinct = sum(length - shared for _, length, shared in sorted_by_start(texts))
        unshared = sum(size for _, size in plan_batches(texts, ACCELERATOR_TOKENS_PER_BATCH, torch.device("cpu")))
        found[name] = {"tokens": sum(counts), DISTINCT: sum(counts) / distinct, UNSHARED: sum(counts) / unshared}
    return found
