"""Numeric ratings, which training reads as pairs with a gap between their sides."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from card_hf.data.examples import Example
from card_hf.data.files import Row
from card_hf.data.formats import Pair, group_of, label_in, number_in, parse_rows, response_in
from card_hf.errors import InputError

RATING_COLUMN = "rating"


@dataclass(frozen=True)
class Rating:
    example: Example
    value: float
    annotator: str
    group: str
    row_number: int


def holds_ratings(rows: Sequence[Row]) -> bool:
    return isinstance(rows[0], Mapping) and RATING_COLUMN in rows[0] and "chosen" not in rows[0]


def read_ratings(rows: Iterable[Row], annotator_column: str, group_column: str | None = None) -> list[Rating]:
    def read_rating(row: Row, number: int) -> Rating:
        example = response_in(row)
        group = group_of(row, example, group_column, f"response {example.response_text}")
        return Rating(example, number_in(row, RATING_COLUMN), label_in(row, annotator_column), group, number)

    return list(parse_rows(rows, read_rating))


def pair_ratings(ratings: Sequence[Rating], seed: int) -> list[Pair]:
    """Chain each annotator's ratings, with those of one prompt next to each other. A tie has a gap of 0.

    Gaps are in units of the annotator's own spread, so neither where a scale starts nor its width matters.
    """
    chains: defaultdict[str, defaultdict[str, list[Rating]]] = defaultdict(lambda: defaultdict(list))
    for rating in random.Random(seed).sample(ratings, len(ratings)):
        chains[rating.annotator][rating.example.prompt_text].append(rating)
    pairs = []
    for annotator, by_prompt in chains.items():
        chain = list(itertools.chain(*by_prompt.values()))
        spread = statistics.pstdev(rating.value for rating in chain) or 1.0
        for neighbours in itertools.pairwise(chain):
            low, high = sorted(neighbours, key=lambda rating: rating.value)
            gap = (high.value - low.value) / spread
            pairs.append(Pair(high.example, low.example, 0.0, high.group, high.row_number, annotator, gap))
    if not any(pair.gap for pair in pairs):
        raise InputError("No annotator gave two different ratings, in the training or in the validation rows.")
    return pairs
