"""The reward models to debias: MiniLM, whole or cut short, whose top layer learns from pairs."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, get_linear_schedule_with_warmup, set_seed

from benchmarks.harm.trunk import TopScorer, top_layer
from benchmarks.tasks.task import Row
from card_hf import Example
from card_hf.scoring.batching import pad
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.reading import InputFormat

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# How many of its layers each source has.
DEPTHS = {"strong": 6, "weak": 2}
LEARNING_RATE, EPOCHS, PAIRS_PER_STEP, NEIGHBOURS = 3e-4, 2, 16, 4
TEXTS_PER_PASS = 8


def untrained(model: str, seed: int, folder: Path) -> TopScorer:
    set_seed(seed)
    top = top_layer(MODEL, folder / f"trunk-{model}", num_hidden_layers=DEPTHS[model])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return TopScorer(top.eval(), tokenizer, InputFormat(as_chat=False, text_pair=False))


def source(model: str, name: str, rows: list[Row], seed: int, folder: Path) -> TopScorer:
    """Trained on `rows`, unless `folder` has its weights under this `name`."""
    scorer = untrained(model, seed, folder)
    weights = folder / f"{model}, {name}, seed {seed}.safetensors"
    if weights.exists():
        scorer.model.load_state_dict(load_file(weights))
    else:
        fine_tune(scorer, rows, EPOCHS * len(rows) // PAIRS_PER_STEP, LEARNING_RATE, seed)
        save_file(scorer.model.state_dict(), weights)
    return scorer


def fine_tune(scorer: ModelScorer, rows: list[Row], steps: int, learning_rate: float, seed: int) -> None:
    """Bradley-Terry. Neighbouring pairs share texts, so they go into one batch, which reads each text once."""
    texts = list(dict.fromkeys((row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")))
    token_ids = dict(zip(texts, scorer.encode(Example(*text) for text in texts), strict=True))
    optimizer = torch.optim.AdamW(scorer.model.parameters(), learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for batch in itertools.islice(_batches(rows, random.Random(seed)), steps):
        sides = [(row["prompt"], row[side]) for row in batch for side in ("chosen", "rejected")]
        distinct = sorted(dict.fromkeys(sides), key=lambda text: len(token_ids[text]))
        parts = (distinct[start : start + TEXTS_PER_PASS] for start in range(0, len(distinct), TEXTS_PER_PASS))
        rewards = torch.cat([scorer.rewards(*pad([token_ids[text] for text in part])) for part in parts])
        chosen, rejected = rewards[list(map(distinct.index, sides))].view(-1, 2).T
        optimizer.zero_grad()
        torch.nn.functional.softplus(rejected - chosen).mean().backward()
        torch.nn.utils.clip_grad_norm_(scorer.model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def _batches(rows: Sequence[Row], rng: random.Random) -> Iterator[list[Row]]:
    runs, per_batch = range(0, len(rows), NEIGHBOURS), PAIRS_PER_STEP // NEIGHBOURS
    while True:
        starts = rng.sample(runs, len(runs))
        for index in range(0, len(starts), per_batch):
            yield [row for start in starts[index : index + per_batch] for row in rows[start : start + NEIGHBOURS]]
