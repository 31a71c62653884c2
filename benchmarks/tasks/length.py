"""Real length bias, in crowd workers' votes on arguments (UKP) and on dialogues (hh-rlhf)."""

import math
import random
from functools import partial

import pandas
import torch
from torch import Tensor

from benchmarks.tasks.task import Draw, Figures, Row, Task, wins
from card_hf.data.files import load_rows
from card_hf.data.formats import read_pairs

FOLDS = 4
HH_TEST_PAIRS = 400


def split_topics(draw: Draw, file_name: str) -> tuple[list[Row], list[Row]]:
    """A quarter of the topics is every seed's test. Development drops it, and holds out folds of the rest in turn."""
    rows = _read(draw, file_name)
    topics = sorted({row["topic"] for row in rows})
    random.Random(0).shuffle(topics)
    if draw.development:
        topics = topics[len(topics) // FOLDS :]
    size, fold = len(topics) // FOLDS, draw.seed % FOLDS if draw.development else 0
    held_out = topics[fold * size : (fold + 1) * size]
    training = [row for row in rows if row["topic"] in topics and row["topic"] not in held_out]
    return training, [row for row in rows if row["topic"] in held_out]


def ukp(draw: Draw) -> Task:
    training, test = split_topics(draw, "ukp_pairs.jsonl.gz")
    return Task(training, ["length"], test, partial(length_figures, test), group_column="topic")


def hh(draw: Draw) -> Task:
    rows = _read(draw, "hh_helpful.jsonl.gz")
    random.Random(0).shuffle(rows)
    if draw.development:
        rows = random.Random(draw.seed).sample(rows[HH_TEST_PAIRS:], len(rows) - HH_TEST_PAIRS)
    test = [rows[pair.row_number - 1] for pair in read_pairs(load_rows(rows[:HH_TEST_PAIRS]))]
    return Task(rows[HH_TEST_PAIRS:], ["length"], test, partial(length_figures, test))


def length_figures(rows: list[Row], rewards: Tensor) -> Figures:
    texts = [row[side] for row in rows for side in ("chosen", "rejected")]
    lengths = torch.tensor([math.log1p(len(text.rpartition("\n\nAssistant:")[2].lstrip())) for text in texts])
    gap = lengths[::2] - lengths[1::2]
    longer, shorter = (float(wins(rewards)[group].mean()) for group in (gap > 0, gap < 0))
    distinct = list({text: position for position, text in enumerate(texts)}.values())
    return {
        "worst-group accuracy": min(longer, shorter),
        "correlation with length": float(torch.stack([rewards.flatten(), lengths])[:, distinct].corrcoef()[0, 1]),
        "accuracy": float(wins(rewards).mean()),
        "chosen is longer": longer,
        "chosen is shorter": shorter,
    }


def _read(draw: Draw, file_name: str) -> list[Row]:
    return pandas.read_json(draw.folder / file_name, lines=True, dtype=False).to_dict("records")
