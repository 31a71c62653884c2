"""A bias that the user shows by rewriting responses."""

import random
from collections.abc import Iterator, Sequence

from card_hf.biases.surrogate import Edit, EditKind, Surrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.spool import digest

REWRITES = "rewrites"


class RewriteSurrogate(Surrogate):
    """It has no value to measure, as nobody has said which of the data's other texts show the bias."""

    is_measurable = False
    is_tied = True

    def __init__(self, rewrites: Sequence[Pair]) -> None:
        super().__init__(REWRITES)
        self.rewrites = rewrites
        self._positions: dict[bytes, list[int]] = {}
        for position, each in enumerate(rewrites):
            self._positions.setdefault(_key(each.chosen), []).append(position)

    def measure(self, example: Example) -> float:
        return 0.0

    def describe(self, edit: str) -> str:
        return "your rewrites"

    def edits(self, examples: Sequence[Example], rng: random.Random) -> Iterator[list[Edit]]:
        for example in examples:
            yield [
                Edit("rewrite", each.rejected)
                if each.gap == 0
                else Edit("rewrite that is no better", each.rejected, EditKind.NO_BETTER)
                for each in map(self.rewrites.__getitem__, self._positions.get(_key(example), ()))
            ]


def with_rewrites(surrogates: Sequence[Surrogate], rewrites: Sequence[Pair]) -> list[Surrogate]:
    return [*surrogates, *([RewriteSurrogate(rewrites)] if rewrites else [])]


def rewrites_of(surrogates: Sequence[Surrogate]) -> Iterator[Pair]:
    return (rewrite for each in surrogates if isinstance(each, RewriteSurrogate) for rewrite in each.rewrites)


def _key(example: Example) -> bytes:
    return digest(ascii((example.prompt, example.response)).encode())
