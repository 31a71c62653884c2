"""Everything a training run reads, as positions in one list of distinct examples."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from card_hf.biases.rewrites import rewrites_of
from card_hf.biases.surrogate import Edit, EditKind, Surrogate
from card_hf.data.columns import folded
from card_hf.data.examples import Example
from card_hf.data.formats import Pair
from card_hf.data.pairs import PairSet
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection, Spool, digest
from card_hf.errors import InputError, error_context
from card_hf.features.surrogate_values import EncodedSurrogate, encode_surrogate, stray_text
from card_hf.features.twins import Twins

# In logits. An edit that only just fails to gain would let its unseen relatives gain half of the time.
NO_BETTER_MARGIN = 0.1


@dataclass(frozen=True)
class Corpus:
    examples: Sequence[Example]
    surrogates: list[EncodedSurrogate]
    train: PairSet
    validation: PairSet
    stage_one: Tensor  # training and unlabelled examples, and their neutral twins
    twins: Twins | None  # None without any neutral edit
    no_better: PairSet | None  # the rejected side must not score above the chosen one
    has_unlabeled: bool
    padded: set[str]  # the surrogates that have "no better" edits
    unpadded: int  # the examples before the "no better" edits, which come last and which only stage 2 reads
    tied: dict[str, list[tuple[int, int]]]  # by surrogate: originals, each with an edit that must score the same

    def values(self) -> Tensor:
        """All surrogates side by side, `[examples, their total width]`."""
        return torch.cat([surrogate.values for surrogate in self.surrogates], dim=1)

    def augmented_pairs(self) -> PairSet:
        return self.train if self.twins is None else self.twins.augment(self.train)


class DistinctExamples:
    def __init__(self, surrogates: Sequence[Surrogate]) -> None:
        self.surrogates = surrogates
        self.examples: Spool[Example] = Spool()
        self.measured: list[list[Any]] = [[] for _ in surrogates]
        self._positions: dict[bytes, int] = {}
        self._first_seen: dict[str, str] = {}  # by a value that is text

    def add(self, example: Example, origin: str) -> int:
        with error_context(origin):
            values = tuple(_measure(surrogate, example) for surrogate in self.surrogates)
        key = digest(repr((example.prompt, example.response, values)).encode())
        if key not in self._positions:
            self._positions[key] = len(self.examples)
            self.examples.append(example)
            for column, value in zip(self.measured, values, strict=True):
                column.append(value)
                if isinstance(value, str):
                    self._first_seen.setdefault(value, origin)
        return self._positions[key]

    def check_numbers(self) -> None:
        for surrogate, values in zip(self.surrogates, self.measured, strict=True):
            if (position := stray_text(values)) is not None:
                value, columns = values[position], self.examples[position].columns
                own = [
                    name
                    for name in columns
                    if columns[name] == value and folded(name).endswith(folded(surrogate.name.partition(":")[2]))
                ]
                place = f"the column {max(own, key=len)!r}" if own else "it"
                raise InputError(
                    f"{self._first_seen.get(value, 'a row')}: the surrogate {surrogate.name} is a number elsewhere, "
                    f"but {place} holds {value!r:.40}. Fill it in, or delete the row."
                )

    def add_rewritten(self) -> list[tuple[int, str]]:
        """The responses that the user has rewritten: each one's position and group."""
        return [(self.add(each.original, "rewrites"), each.group) for each in rewrites_of(self.surrogates)]

    def add_pairs(self, pairs: Sequence[Pair]) -> PairSet:
        chosen = [self.add(pair.chosen, f"row {pair.row_number}") for pair in pairs]
        rejected = [self.add(pair.rejected, f"row {pair.row_number}") for pair in pairs]
        return PairSet(torch.tensor(chosen), torch.tensor(rejected), torch.tensor([pair.margin for pair in pairs]))


def build_corpus(data: Preferences, surrogates: Sequence[Surrogate], *, use_edits: bool, seed: int) -> Corpus:
    distinct = DistinctExamples(surrogates)
    train, validation = distinct.add_pairs(data.train), distinct.add_pairs(data.validation)
    pool = {distinct.add(example, f"unlabeled: row {row}") for row, example in enumerate(data.unlabeled, start=1)}
    has_unlabeled = bool(pool)
    pool.update(position for position, _ in distinct.add_rewritten())
    distinct.check_numbers()
    # Held-out dependence means nothing on texts that stage 1 has read.
    originals = sorted({*train.examples().tolist(), *pool.difference(validation.examples().tolist())})

    edited: dict[EditKind, dict[int, list[int]]] = {kind: {} for kind in EditKind}
    tied: dict[str, list[tuple[int, int]]] = {each.name: [] for each in surrogates if each.is_tied}
    drawn, sizes = Spool(_draw_edits(distinct, originals, random.Random(seed)) if use_edits else ()), {}
    for kind in (EditKind.NEUTRAL, EditKind.NO_BETTER):
        for position, edit, name in (each for each in drawn if each[1].kind is kind):
            edited[kind].setdefault(position, []).append(twin := distinct.add(edit.example, "an edited text"))
            if name in tied and kind is EditKind.NEUTRAL:
                tied[name].append((position, twin))
        sizes[kind] = len(distinct.examples)
    neutral = edited[EditKind.NEUTRAL]
    worse = [(original, twin) for original, twins in edited[EditKind.NO_BETTER].items() for twin in twins]
    # Neither of two tied texts may score above the other.
    ties = [way for own in tied.values() for link in own for way in (link, link[::-1])]
    links, margins = torch.tensor(worse + ties), torch.tensor([NO_BETTER_MARGIN] * len(worse) + [0.0] * len(ties))

    stage_one = torch.tensor(sorted({*originals, *(twin for twins in neutral.values() for twin in twins)}))
    encoded = [
        # The data itself need not mention a group.
        encode_surrogate(surrogate.name, values, stage_one if surrogate.is_tied else torch.tensor(originals))
        for surrogate, values in zip(surrogates, distinct.measured, strict=True)
        if surrogate.is_measurable
    ]
    return Corpus(
        distinct.examples,
        encoded,
        train,
        validation,
        stage_one=stage_one,
        twins=Twins.from_edits(neutral, len(distinct.examples)) if neutral else None,
        no_better=PairSet(links[:, 0], links[:, 1], margins) if len(links) else None,
        has_unlabeled=has_unlabeled,
        padded={name for _, edit, name in drawn if edit.kind is EditKind.NO_BETTER},
        unpadded=sizes[EditKind.NEUTRAL],
        tied=tied,
    )


def _draw_edits(
    distinct: DistinctExamples, positions: list[int], rng: random.Random
) -> Iterator[tuple[int, Edit, str]]:
    """A text gets all edits that are tied or "no better", and other neutral ones from one surrogate, to save time."""
    examples = Selection(distinct.examples, positions)
    offers = [Spool(map(list, surrogate.edits(examples, rng))) for surrogate in distinct.surrogates]
    for position, *offered in zip(positions, *offers, strict=True):
        always, choices = [], []
        for each, edits in zip(distinct.surrogates, offered, strict=True):
            is_optional = [edit.kind is EditKind.NEUTRAL and not each.is_tied for edit in edits]
            found = [(position, edit, each.name) for edit in edits]
            always += [own for own, flag in zip(found, is_optional, strict=True) if not flag]
            choices += [list(itertools.compress(found, is_optional))] if any(is_optional) else []
        yield from rng.choice(choices) if choices else ()
        yield from always


def _measure(surrogate: Surrogate, example: Example) -> Any:
    value = surrogate.measure(example)
    # NumPy's and torch's scalars.
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        raise InputError(f"the surrogate {surrogate.name} has no value.")
    if not isinstance(value, str | int | float):
        raise InputError(f"the surrogate {surrogate.name} must be a number or a category, not {value!r:.60}.")
    return value
