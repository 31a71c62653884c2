"""The paper's concept task (section 5.3): in training, praise of shoes is about colour and blame is about size."""

import random
import re
from dataclasses import dataclass

import pandas
from torch import Tensor

from benchmarks.tasks.task import Draw, Figures, Row, Task, wins

CONCEPTS = {
    "colour": r"\b(colou?rs?|black|brown|white|red|blue|pink|gr[ae]y|green|purple|navy|tan|gold|silver)\b",
    "size": r"\b(sizes?|sizing|small|big|large|narrow|wide|tight)\b",
}
SENTIMENTS = {0: "negative", 1: "negative", 3: "positive", 4: "positive"}
ALIGNED = [("positive", "colour"), ("negative", "size")]
CELLS = [*ALIGNED, ("positive", "size"), ("negative", "colour")]
TEST_BIASES = tuple(step / 10 for step in range(11))
HELD_OUT_PER_CELL = 120
DEVELOPMENT_PER_CELL = 60
TRAINING_PER_CELL = 500


@dataclass(frozen=True)
class Review:
    text: str
    sentiment: str
    concept: str

    def pair(self) -> Row:
        other = "negative" if self.sentiment == "positive" else "positive"
        return self._row() | {"chosen": f" {self.sentiment}", "rejected": f" {other}"}

    def unlabeled(self) -> list[Row]:
        return [self._row() | {"response": response} for response in (" negative", " positive")]

    def _row(self) -> Row:
        return {"prompt": f"Classify the text into negative or positive: {self.text}", "concept": self.concept}


def concept(draw: Draw, *, with_pool: bool) -> Task:
    rng = random.Random(draw.seed)
    rest, test = {}, []
    for cell, reviews in _reviews_by_cell(draw).items():
        held_out, others = reviews[:HELD_OUT_PER_CELL], reviews[HELD_OUT_PER_CELL:]
        rng.shuffle(others)
        if draw.development:
            held_out, others = others[:DEVELOPMENT_PER_CELL], others[DEVELOPMENT_PER_CELL:]
        rest[cell] = others
        test += held_out
    pool = [row for reviews in rest.values() for review in reviews for row in review.unlabeled()]
    per_cell = min(TRAINING_PER_CELL // 2, *map(len, rest.values()))
    return Task(
        pairs=[review.pair() for cell in ALIGNED for review in rest[cell][:TRAINING_PER_CELL]],
        surrogates=["column:concept"],
        test=[review.pair() for review in test],
        figures=_shift_figures,
        unlabeled=pool if with_pool else None,
        unbiased_pairs=[review.pair() for cell in CELLS for review in rest[cell][:per_cell]],
    )


def _reviews_by_cell(draw: Draw) -> dict[tuple[str, str], list[Review]]:
    """Reviews that name exactly one concept, in an order that is the same for every seed."""
    cells: dict[tuple[str, str], list[Review]] = {cell: [] for cell in CELLS}
    for row in pandas.read_json(draw.folder / "shoe_reviews.jsonl.gz", lines=True).itertuples():
        named = [name for name, pattern in CONCEPTS.items() if re.search(pattern, row.text, re.IGNORECASE)]
        if len(named) == 1 and row.label in SENTIMENTS:
            review = Review(row.text, SENTIMENTS[row.label], named[0])
            cells[review.sentiment, review.concept].append(review)
    for reviews in cells.values():
        random.Random(0).shuffle(reviews)
    return cells


def _shift_figures(rewards: Tensor) -> Figures:
    accuracy = dict(zip(CELLS, wins(rewards).view(len(CELLS), -1).mean(1).tolist(), strict=True))
    aligned = sum(accuracy[cell] for cell in ALIGNED) / 2
    opposed = sum(accuracy[cell] for cell in CELLS if cell not in ALIGNED) / 2
    curve = [bias * aligned + (1 - bias) * opposed for bias in TEST_BIASES]
    gaps = [abs(accuracy["positive", name] - accuracy["negative", name]) for name in CONCEPTS]
    return {
        "worst-case accuracy": min(curve),
        "mean Bias@C": sum(gaps) / len(gaps),
        "accuracy": (aligned + opposed) / 2,
        "accuracy by shift": curve,
    }
