"""Numeric ratings, which training reads as pairs with a gap between their sides."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.data.columns import Row, number_in
from card_hf.data.examples import Example
from card_hf.data.formats import RATING_COLUMN, Pair, group_of, label_in, parse_rows, response_in
from card_hf.data.row_stream import RowStream
from card_hf.data.spool import Selection, Spool, digest
from card_hf.errors import InputError


@dataclass(frozen=True)
class Rating:
    example: Example
    value: float
    annotator: str
    group: str
    row_number: int

    @property
    def examples(self) -> tuple[Example, ...]:
        return (self.example,)


def read_ratings(rows: RowStream, annotator_column: str | None, group_column: str | None = None) -> Sequence[Rating]:
    """Without an annotator the responses are yet to be scored, and their row numbers stand in for ratings."""
    rows.reserved.update(filter(None, (group_column, annotator_column)))

    def read_rating(row: Row, number: int) -> Rating:
        example = response_in(row, rows)
        group = group_of(row, example, group_column, f"response {example.response_text}")
        if annotator_column is None:
            return Rating(example, number, "", group, number)
        return Rating(example, number_in(row, RATING_COLUMN), label_in(row, annotator_column), group, number)

    return Spool(parse_rows(rows, read_rating))


def pair_ratings(ratings: Sequence[Rating], seed: int) -> Sequence[Pair]:
    """Chain each annotator's ratings, with those of one prompt next to each other. A tie has a gap of 0.

    Gaps are in units of the annotator's own spread, so neither where a scale starts nor its width matters.
    """
    chains: defaultdict[str, defaultdict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position in random.Random(seed).sample(range(len(ratings)), len(ratings)):
        rating = ratings[position]
        chains[rating.annotator][digest(rating.example.prompt_text.encode())].append(position)
    pairs: Spool[Pair] = Spool()
    for annotator, by_prompt in chains.items():
        chain = Selection(ratings, itertools.chain(*by_prompt.values()))
        spread = statistics.pstdev(rating.value for rating in chain) or 1.0
        for neighbours in itertools.pairwise(chain):
            low, high = sorted(neighbours, key=lambda rating: rating.value)
            gap = (high.value - low.value) / spread
            pairs.append(Pair(high.example, low.example, 0.0, high.group, high.row_number, annotator, gap))
    if not pairs:
        raise InputError("Too few rows: training and validation each need two responses from one annotator or model.")
    if not any(pair.gap for pair in pairs):
        raise InputError("No annotator gave two different ratings, in the training or in the validation rows.")
    return pairs
