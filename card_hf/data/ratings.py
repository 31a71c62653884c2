"""Rated responses, and the pairs that they make."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from card_hf.data.examples import Example
from card_hf.data.formats import Pair, annotator_in, group_of, response_in, states_a_preference, unless_empty
from card_hf.data.layouts import ranked_pairs
from card_hf.data.rows import Row, RowStream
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

    def showing(self, value: float) -> "Rating":
        """With that value, in its example's column `rating` too."""
        example = replace(self.example, columns={**self.example.columns, "rating": value})
        return replace(self, example=example, value=value)

    def over(self, low: "Rating", gap: float | None = None) -> Pair:
        return Pair(self.example, low.example, 0.0, self.group, self.row_number, self.annotator, gap, low.row_number)


def read_ratings(
    rows: RowStream, annotator_column: str | None, group_column: str | None = None, *, are_rated: bool = False
) -> Sequence[Rating]:
    """Responses that are not rated, by an annotator or otherwise, get their row numbers in place of ratings."""

    def read_rating(row: Row, number: int) -> Rating:
        example = response_in(row, rows)
        value = rows.number_in(row, "rating") if are_rated or annotator_column else number
        return Rating(example, value, annotator_in(row, annotator_column), group_of(row, group_column, example), number)

    return Spool(rows.parsed(read_rating))


def sample_prompts(ratings: Sequence[Rating], most: int | None, seed: int) -> Sequence[Rating]:
    """All responses to random prompts, up to `most` responses."""
    keys = [digest(ascii((seed, each.example.prompt_text or each.row_number)).encode()) for each in ratings]
    return Selection(ratings, sorted(sorted(range(len(keys)), key=keys.__getitem__)[:most]))


def pair_within_prompts(ratings: Sequence[Rating], rows: RowStream) -> Sequence[Pair]:
    """Each response against those to its prompt that have a lower mean rating."""
    by_prompt: defaultdict[bytes, defaultdict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, rating in enumerate(ratings):
        if not (prompt := rating.example.prompt_text).strip():
            raise InputError(f"row {position + 1}: it has no prompt, and rated responses are compared within a prompt.")
        by_prompt[digest(prompt.encode())][digest(rating.example.response_text.encode())].append(position)

    def compared(copies: list[list[int]]) -> Iterator[Pair]:
        rated = [ratings[own[0]].showing(statistics.fmean(ratings[at].value for at in own)) for own in copies]
        if len({each.value for each in rated}) == 1:
            rows.tally["skipped because no response to their prompt has another rating"] += sum(map(len, copies))
        return (rated[better].over(rated[worse]) for better, worse in ranked_pairs([each.value for each in rated]))

    pairs = (pair for responses in by_prompt.values() for pair in compared(list(responses.values())))
    return unless_empty(Spool(pair for pair in pairs if states_a_preference(pair, rows)), rows)


def pair_ratings(ratings: Sequence[Rating], seed: int) -> Sequence[Pair]:
    """Chain each annotator's ratings, with those of one prompt next to each other. A tie has a gap of 0.

    Gaps are in units of the annotator's own spread, so neither where a scale starts nor its width matters.
    """
    chains: defaultdict[str, defaultdict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position in random.Random(seed).sample(range(len(ratings)), len(ratings)):
        rating = ratings[position]
        chains[rating.annotator][digest(rating.example.prompt_text.encode())].append(position)
    pairs: Spool[Pair] = Spool()
    for by_prompt in chains.values():
        chain = Selection(ratings, itertools.chain(*by_prompt.values()))
        spread = statistics.pstdev(rating.value for rating in chain) or 1.0
        for neighbours in itertools.pairwise(chain):
            low, high = sorted(neighbours, key=lambda rating: rating.value)
            pairs.append(high.over(low, (high.value - low.value) / spread))
    if not pairs:
        raise InputError("Too few rows: training and validation each need two responses from one annotator or model.")
    if not any(pair.gap for pair in pairs):
        raise InputError("No annotator gave two different ratings, in the training or in the validation rows.")
    return pairs
