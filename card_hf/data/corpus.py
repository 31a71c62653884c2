"""Everything a training run reads, as positions in one list of distinct examples."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from card_hf.data.encoding import EncodedSurrogate, encode_surrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.spool import Selection, Spool, digest
from card_hf.data.surrogates import Surrogate
from card_hf.errors import InputError, blaming


@dataclass(frozen=True)
class PairSet:
    chosen: Tensor  # [pairs], positions of examples
    rejected: Tensor  # [pairs]
    margin: Tensor  # [pairs]

    def __len__(self) -> int:
        return len(self.chosen)

    def examples(self) -> Tensor:
        return torch.cat([self.chosen, self.rejected]).unique()

    def select(self, keep: Tensor) -> "PairSet":
        return PairSet(self.chosen[keep], self.rejected[keep], self.margin[keep])

    def with_twins(self, twins: Tensor) -> "PairSet":
        """Each pair four times, with either side edited or not: the edit then says nothing about the label."""
        chosen = torch.cat([self.chosen, self.chosen, twins[self.chosen], twins[self.chosen]])
        rejected = torch.cat([self.rejected, twins[self.rejected]] * 2)
        # A pair that differs by the edit alone states no preference once both sides are the same text.
        keep = (chosen != rejected) & (twins[chosen] != rejected)
        return PairSet(chosen, rejected, self.margin.repeat(4)).select(keep) if keep.any() else self


@dataclass(frozen=True)
class Corpus:
    examples: Sequence[Example]
    surrogates: list[EncodedSurrogate]
    train: PairSet
    validation: PairSet
    stage_one: Tensor  # training and unlabelled examples, and their twins
    twins: Tensor | None  # [examples], each example's edited twin or else itself; None without any edit
    has_unlabeled: bool

    def values(self) -> Tensor:
        """All surrogates side by side, `[examples, their total width]`."""
        return torch.cat([surrogate.values for surrogate in self.surrogates], dim=1)


class DistinctExamples:
    def __init__(self, surrogates: Sequence[Surrogate]) -> None:
        self.surrogates = surrogates
        self.examples: Spool[Example] = Spool()
        self.measured: list[list[Any]] = [[] for _ in surrogates]
        self._positions: dict[bytes, int] = {}

    def add(self, example: Example, origin: str) -> int:
        with blaming(origin):
            values = tuple(_measure(surrogate, example) for surrogate in self.surrogates)
        key = digest(repr((example.prompt, example.response, values)).encode())
        if key not in self._positions:
            self._positions[key] = len(self.examples)
            self.examples.append(example)
            for column, value in zip(self.measured, values, strict=True):
                column.append(value)
        return self._positions[key]

    def add_pairs(self, pairs: Sequence[Pair]) -> PairSet:
        chosen = [self.add(pair.chosen, f"row {pair.row_number}") for pair in pairs]
        rejected = [self.add(pair.rejected, f"row {pair.row_number}") for pair in pairs]
        return PairSet(torch.tensor(chosen), torch.tensor(rejected), torch.tensor([pair.margin for pair in pairs]))


def build_corpus(
    train: Sequence[Pair],
    validation: Sequence[Pair],
    unlabeled: Iterable[Example],
    surrogates: Sequence[Surrogate],
    *,
    use_edits: bool,
    seed: int,
) -> Corpus:
    distinct = DistinctExamples(surrogates)
    train_set, validation_set = distinct.add_pairs(train), distinct.add_pairs(validation)
    pool = {distinct.add(example, f"unlabeled: row {row}") for row, example in enumerate(unlabeled, start=1)}
    # Held-out dependence means nothing on texts that stage 1 has read.
    originals = sorted({*train_set.examples().tolist(), *pool.difference(validation_set.examples().tolist())})
    edited = _add_twins(distinct, originals, random.Random(seed)) if use_edits else {}

    twins = None
    if edited:
        links = {twin: original for original, twin in edited.items()} | edited
        twins = torch.tensor([links.get(position, position) for position in range(len(distinct.examples))])
    encoded = [
        encode_surrogate(surrogate.name, values, torch.tensor(originals))
        for surrogate, values in zip(surrogates, distinct.measured, strict=True)
    ]
    stage_one = torch.tensor(sorted({*originals, *edited.values()}))
    return Corpus(distinct.examples, encoded, train_set, validation_set, stage_one, twins, bool(pool))


def _add_twins(distinct: DistinctExamples, positions: list[int], rng: random.Random) -> dict[int, int]:
    """One twin for each example that some surrogate can edit."""
    responses = Spool(example.response_text for example in Selection(distinct.examples, positions))
    edits = [Spool(surrogate.edit(responses, rng)) for surrogate in distinct.surrogates]
    twins = {}
    for position, *candidates in zip(positions, *edits, strict=True):
        texts = [text for text in candidates if text is not None]
        if texts and (twin := distinct.examples[position].with_response_text(rng.choice(texts))):
            twins[position] = distinct.add(twin, "an edited text")
    return twins


def _measure(surrogate: Surrogate, example: Example) -> Any:
    value = surrogate.measure(example)
    # NumPy's and torch's scalars.
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        raise InputError(f"the surrogate {surrogate.name} has no value.")
    if not isinstance(value, str | int | float):
        raise InputError(f"the surrogate {surrogate.name} must be a number or a category, not {value!r:.60}.")
    return value
