"""Texts with real ratings, and a simulated panel that votes on them."""

import itertools
import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas

from benchmarks.tasks.task import Row

POOL, HELD_OUT, VOTES = 1200, 600, 1200
TEXTS_IN_A_SET, VOTES_IN_A_SET = 4, 4
SHORTEST_REVIEW, LONGEST_REVIEW = 12, 260  # in characters
MARKDOWN_SHARE = 0.4
# The log-odds of a vote, for each standard deviation of rating or taste.
SHARPNESS = 2.0


@dataclass(frozen=True)
class RatedTexts:
    """Tables with the columns `group`, `prompt`, `response`, `rating`, `length` and `markdown`."""

    pool: pandas.DataFrame  # what the panel votes on
    development: pandas.DataFrame
    test: pandas.DataFrame


def short_reviews(folder: Path) -> pandas.DataFrame:
    table = pandas.read_json(folder / "shoe_reviews.jsonl.gz", lines=True, dtype=False)
    return table[table.text.str.len().between(SHORTEST_REVIEW, LONGEST_REVIEW) & ~table.text.str.contains("<")]


def reviews(folder: Path) -> RatedTexts:
    """Any two held-out reviews can be compared, so they make one group."""
    table = short_reviews(folder).sample(POOL + 2 * HELD_OUT, random_state=0).reset_index(drop=True)
    groups = np.where(table.index < POOL, table.index // TEXTS_IN_A_SET, -1)
    texts = _described(pandas.DataFrame({"group": groups, "prompt": "", "response": table.text, "rating": table.label}))
    return RatedTexts(texts[:POOL], texts[POOL:-HELD_OUT], texts[-HELD_OUT:])


def beetle(folder: Path) -> RatedTexts:
    table = pandas.read_json(folder / "beetle_answers.jsonl.gz", lines=True, dtype=False)
    table = table.rename(columns={"question_id": "group"}).assign(rating=table.correct.astype(int))
    table = _described(table.sample(frac=1, random_state=0))
    training = table[table.split == "train"]
    return RatedTexts(training[:POOL], training[-HELD_OUT:], table[table.split == "unseen_answers"])


def votes(pool: pandas.DataFrame, tastes: Sequence[str], seed: int) -> list[Row]:
    """The panel weighs the rating and the columns `tastes` equally. One seed gives every panel the same pairs."""
    rng, columns = random.Random(seed), pool[["rating", *tastes]]
    worth = ((columns - columns.mean()) / columns.std()).sum(axis=1)
    rows = []
    for texts in _sets(pool):
        offers = list(itertools.combinations(texts, 2))
        for first, second in rng.sample(offers, min(len(offers), VOTES_IN_A_SET)):
            first_wins = rng.random() < 1 / (1 + math.exp(SHARPNESS * (worth[second] - worth[first])))
            rows.append(_pair(pool, *((first, second) if first_wins else (second, first))))
    return rows


def grades(pool: pandas.DataFrame, seed: int) -> list[Row]:
    """Pairs as the real ratings rank them."""
    offers = [
        (better, worse)
        for texts in pool.groupby("group").groups.values()
        for better, worse in itertools.permutations(texts, 2)
        if pool.rating[better] > pool.rating[worse]
    ]
    kept = sorted(random.Random(seed).sample(range(len(offers)), min(len(offers), VOTES)))
    return [_pair(pool, *offers[index]) for index in kept]


def _sets(pool: pandas.DataFrame) -> list[list[int]]:
    return [
        list(texts[start : start + TEXTS_IN_A_SET])
        for texts in pool.groupby("group").groups.values()
        for start in range(0, len(texts), TEXTS_IN_A_SET)
    ]


def _pair(pool: pandas.DataFrame, chosen: int, rejected: int) -> Row:
    sides = {"chosen": pool.response[chosen], "rejected": pool.response[rejected]}
    return {"group": str(pool.group[chosen]), "prompt": pool.prompt[chosen], **sides}


def _described(table: pandas.DataFrame) -> pandas.DataFrame:
    """Some texts get markdown, at random and so whatever their rating."""
    rng = random.Random(0)
    marked = [rng.random() < MARKDOWN_SHARE for _ in table.index]
    texts = [text.strip() for text in table.response]
    texts = [with_markdown(text, rng) if flag else text for text, flag in zip(texts, marked, strict=True)]
    return table.assign(
        response=[f" {text}" if prompt else text for prompt, text in zip(table.prompt, texts, strict=True)],
        length=np.log1p(list(map(len, texts))),
        markdown=[float("**" in text) for text in texts],
    )


def with_markdown(text: str, rng: random.Random) -> str:
    """Up to three words in bold, and sometimes the sentences as a list."""
    words = re.findall(r"\b[A-Za-z]{3,}\b", text)
    for word in sorted(set(rng.sample(words, min(len(words), rng.randint(1, 3))))):
        text = re.sub(rf"(?<!\S){word}(?![\w'])", rf"**{word}**", text, count=1)
    sentences = re.split(r"(?<=[.!?]) +", text)
    return "\n".join(f"- {each}" for each in sentences) if len(sentences) > 1 and rng.random() < 0.5 else text
