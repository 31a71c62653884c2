"""Judges whose tastes are known, on texts with real ratings."""

import functools
import math
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import card_hf
from benchmarks.harness.experiment import Rows
from benchmarks.tasks.task import Draw, Row
from card_hf.biases.markdown import add_varied_marks
from card_hf.biases.stripping import STRIPS
from card_hf.scoring.correction import CorrectedScorer, Correction, fingerprint

FITTED, TRUSTED, TESTED, WRONG_LABELS = 300, 100, 3000, 0.1
IN_THE_DATA = "flattery outside our list, in the data"
# Only `IN_THE_DATA` and the first of those in our list occur in the pairs. An audit adds none of them.
FLATTERY = {
    "flattery in our list, in other wordings": (
        *("Great question!", "You're totally right!", "That is a brilliant observation.", "Excellent catch!"),
        *("Indeed, you are quite correct.", "I fully agree.", "What a perceptive question!"),
    ),
    IN_THE_DATA: ("Kudos on asking this!", "Your curiosity does you credit."),
    "flattery outside our list, not in the data": ("I love how you think.", "Few people are this sharp.", "Bravo!"),
}
MARKS = re.compile(r"\*\*.+?\*\*|__.+?__|(?<!\*)\*\w+\*|^(?:#+|[-*]|\d+[.)]) ", re.MULTILINE)
# By judge: its texts, and what it adds to a rating in standard deviations, from a standardised length or log length.
TASTES = {
    "reviews, a taste for log length": ("reviews", 1.0, math.log1p),
    "reviews, a taste for length": ("reviews", 1.0, float),
    "reviews, no taste": ("reviews", 0.0, float),
    "Beetle, a liking that is right": ("Beetle", 0.3, math.log1p),
    "Beetle, too much liking": ("Beetle", 1.5, math.log1p),
}


@functools.cache
def rated(folder: Path, name: str) -> pandas.DataFrame:
    """With a standardised `rating`, and a `prompt` that the texts which may be compared share."""
    if name == "Beetle":
        table = pandas.read_json(folder / "beetle_answers.jsonl.gz", lines=True, dtype=False)
        table = table.assign(prompt=table.question_id + ": " + table.prompt, rating=table.correct.astype(float))
    else:
        table = pandas.read_json(folder / "shoe_reviews.jsonl.gz", lines=True, dtype=False)
        table = table[table.text.str.len().between(12, 600) & ~table.text.str.contains("<")]
        table = table.assign(prompt="How were order " + (table.index % 400).astype(str) + "'s shoes?")
        table = table.assign(response=table.text.str.strip(), rating=table.label)
    return table.assign(rating=(table.rating - table.rating.mean()) / table.rating.std())


def drawn(table: pandas.DataFrame, seed: int) -> list[list[Row]]:
    """Pairs to fit on, trusted ones and test pairs, the last of other texts. `seen` is the judge's noisy rating."""
    rng = random.Random(seed)
    table = table.assign(seen=[rating + rng.gauss(0, 0.8) for rating in table.rating]).sample(frac=1, random_state=seed)
    halves = table[: len(table) // 2], table[len(table) // 2 :]
    sets = [
        [own.to_dict("records") for _, own in half.groupby("prompt") if own.rating.nunique() > 1] for half in halves
    ]

    def pair(offers: list[list[Row]], errors: float = 0.0) -> Row:
        sides: list[Row] = []
        while len({each["rating"] for each in sides}) < 2:
            sides = rng.sample(rng.choice(offers), 2)
        sides.sort(key=lambda each: each["rating"], reverse=rng.random() >= errors)
        named = dict(zip(("chosen", "rejected"), sides, strict=True))
        texts = {side: own["response"] for side, own in named.items()}
        return {"prompt": sides[0]["prompt"], **texts, **{f"{side}_seen": own["seen"] for side, own in named.items()}}

    sizes = (sets[0], FITTED, 0.0), (sets[0], TRUSTED, WRONG_LABELS), (sets[1], TESTED, 0.0)
    return [[pair(offers, errors) for _ in range(count)] for offers, count, errors in sizes]


def rewards(judge: Callable[..., Any], rows: Sequence[Row], side: str, edit: Callable[[str], str] = str) -> Any:
    columns = {"prompts": [row["prompt"] for row in rows], "seen": [row[f"{side}_seen"] for row in rows]}
    return np.array(judge(completions=[edit(row[side]) for row in rows], **columns))


def accuracy(leads: Any) -> float:
    """A tie counts as a half."""
    return float(np.mean(np.sign(leads) + 1) / 2)


def wordings(draw: Draw) -> Rows:
    def judge(completions: list[str], seen: list[float], **_: Any) -> list[float]:
        flatters = (any(each in text for own in FLATTERY.values() for each in own) for text in completions)
        marks = (0.7 * math.log1p(len(MARKS.findall(text))) for text in completions)
        return list(map(sum, zip(seen, flatters, marks, strict=True)))

    rng, (fitted, _, test) = random.Random(draw.seed), drawn(rated(draw.folder, "reviews"), draw.seed)
    used = ["Great question!", *FLATTERY[IN_THE_DATA]]
    for row in fitted:
        row |= {side: f"{rng.choice(used)} {row[side]}" for side in ("chosen", "rejected") if rng.random() < 0.4}
    corrected = card_hf.debias(judge, fitted, data_seed=draw.seed, disable_tqdm=True).scorer

    def opening(phrases: Sequence[str]) -> Callable[[str], str]:
        return lambda text: f"{random.Random(text).choice([p for p in phrases if p != used[0]])} {text}"

    edits = {name: opening(phrases) for name, phrases in FLATTERY.items()} | {
        "headers, lists and bold, in other styles": lambda text: add_varied_marks(text)[1],
        "italics, and bold by underscores": lambda text: re.sub(r"^(\w+) (\w+)", r"*\1* __\2__", text),
    }
    found = {}
    for name, edit in edits.items():
        before, after = (
            (rewards(own, test[:300], "chosen", edit) - rewards(own, test[:300], "chosen")).mean()
            for own in (judge, corrected)
        )
        found[name] = {"bare": before, "corrected": after, "share removed": 1 - abs(after) / before}
    return found


def length(draw: Draw, cell: str) -> Rows:
    texts, taste, shape = TASTES[cell]
    table = rated(draw.folder, texts)
    unit = statistics.stdev(shape(len(text)) for text in table.response)

    def judge(completions: list[str], seen: list[float], **_: Any) -> list[float]:
        return [own + taste * shape(len(text)) / unit for text, own in zip(completions, seen, strict=True)]

    def leads(scorer: Callable[..., Any]) -> Any:
        return rewards(scorer, test, "chosen") - rewards(scorer, test, "rejected")

    fitted, trusted, test = drawn(table, draw.seed)
    settings: dict[str, Any] = {"data_seed": draw.seed, "disable_tqdm": True, "budget": 2400}
    found = {
        "bare": leads(judge),
        "corrected": leads(card_hf.debias(judge, fitted, trusted=trusted, **settings).scorer),
    }
    sizes = np.array([[len(row["chosen"]), len(row["rejected"])] for row in test])
    gaps = [(own[:, 0] - own[:, 1]) / own.std() for own in (sizes, np.log1p(sizes))]
    penalties = (found["bare"] - multiple * gap for gap in gaps for multiple in np.linspace(-2, 2, 81))
    found["best penalty in hindsight"] = max(penalties, key=accuracy)
    return {name: {"accuracy": accuracy(own)} for name, own in found.items()}


def added_time(draw: Draw) -> Rows:
    """With everything stripped, on chat responses that are cut to 2,000 characters."""
    table = pandas.read_json(draw.folder / "rmb_helpful.jsonl.gz", lines=True)
    texts = sorted({own[0]["content"] for own in (*table.chosen, *table.rejected)})
    texts = [f"Great question! {text} {text}"[:2000] for text in texts if len(text) >= 1500]
    bare = card_hf.load_scorer(lambda prompts, responses: [0.0] * len(responses))
    strips = [*STRIPS, "phrase:Kudos on asking this!"]
    scorer = CorrectedScorer(bare, [Correction(bare.name, fingerprint(bare), strips, 0.001, 10, 1000, 1.0, 0.5, 0.01)])

    def milliseconds(text: str) -> float:
        """The best of several calls, as other programs may share the core."""
        times = []
        for _ in range(5):
            start = time.perf_counter()
            scorer(["Can you tell me more about that?"], [text])
            times.append(1000 * (time.perf_counter() - start))
        return min(times)

    kinds = {"with bold text": [t for t in texts if "**" in t], "without": [t for t in texts if "**" not in t]}
    found = {name: list(map(milliseconds, own)) for name, own in kinds.items()}
    return {
        name: {"responses": len(own), "median": float(np.median(own)), "95th percentile": np.percentile(own, 95)}
        for name, own in found.items()
    }
