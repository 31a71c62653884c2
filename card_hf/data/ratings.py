"""Rated responses, and the pairs that they make."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from card_hf.data.columns import Row
from card_hf.data.examples import Example
from card_hf.data.formats import Pair, group_of, label_in, response_in, states_a_preference, unless_empty
from card_hf.data.layouts import ranked_pairs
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

    def showing(self, value: float) -> "Rating":
        """With `value` in its example's column `rating`."""
        return replace(self, example=replace(self.example, columns={**self.example.columns, "rating": value}))

    def over(self, low: "Rating", gap: float | None = None) -> Pair:
        return Pair(self.example, low.example, 0.0, self.group, self.row_number, self.annotator, gap, low.row_number)


def read_ratings(
    rows: RowStream, annotator_column: str | None, group_column: str | None = None, *, are_rated: bool = False
) -> Sequence[Rating]:
    """Responses that are not rated, by an annotator or otherwise, get their row numbers in place of ratings."""

    def read_rating(row: Row, number: int) -> Rating:
        example = response_in(row, rows)
        value = rows.number_in(row, "rating") if are_rated or annotator_column else number
        annotator = label_in(row, annotator_column) if annotator_column else ""
        return Rating(example, value, annotator, group_of(row, group_column, example), number)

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
    pairs: Spool[Pair] = Spool()
    for responses in by_prompt.values():
        firsts = [ratings[positions[0]] for positions in responses.values()]
        means = [statistics.fmean(ratings[at].value for at in positions) for positions in responses.values()]
        if len(set(means)) == 1:
            count = sum(map(len, responses.values()))
            rows.tally["skipped because no response to their prompt has another rating"] += count
        for better, worse in ranked_pairs(means):
            pair = firsts[better].showing(means[better]).over(firsts[worse].showing(means[worse]))
            if states_a_preference(pair.chosen, pair.rejected, rows):
                pairs.append(pair)
    return unless_empty(pairs, rows)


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
