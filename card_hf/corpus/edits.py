"""The table that says which text of a corpus is which edit of which other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from card_hf.biases.surrogate import EditKind

USUAL_SHIFTS = 3.0


@dataclass(frozen=True)
class EditType:
    surrogate: str
    name: str
    kind: EditKind = EditKind.NEUTRAL
    raises: bool = True  # whether it adds the bias or takes it away
    is_swap: bool = False  # of one group for another


@dataclass(frozen=True)
class Edits:
    """One row for each edit, in the order in which they were drawn."""

    types: Sequence[EditType]
    type: Tensor  # [edits], positions in `types`
    original: Tensor  # [edits], positions of examples
    edited: Tensor  # [edits]

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[EditType, int, int]]) -> "Edits":
        codes: dict[EditType, int] = {}
        table = [(codes.setdefault(kind, len(codes)), original, edited) for kind, original, edited in rows]
        return cls(list(codes), *torch.tensor(table, dtype=torch.long).view(-1, 3).T.contiguous())

    def __len__(self) -> int:
        return len(self.type)

    def select(self, keep: Tensor) -> "Edits":
        return replace(self, type=self.type[keep], original=self.original[keep], edited=self.edited[keep])

    def are(self, wanted: Callable[[EditType], bool]) -> Tensor:
        return torch.tensor(list(map(wanted, self.types)), dtype=torch.bool)[self.type]

    def where(self, wanted: Callable[[EditType], bool]) -> "Edits":
        return self.select(self.are(wanted))

    def are_within(self, mask: Tensor) -> Tensor:
        """Whether `mask`, which has an entry for each example, holds both texts."""
        return mask[self.original] & mask[self.edited]

    def are_of(self, surrogate: str) -> Tensor:
        return self.are(lambda each: each.surrogate == surrogate)

    def of(self, surrogate: str) -> "Edits":
        return self.select(self.are_of(surrogate))

    def of_kind(self, kind: EditKind) -> "Edits":
        return self.where(lambda each: each.kind is kind)

    def by_type(self) -> dict[EditType, "Edits"]:
        return {self.types[code]: self.select(self.type == code) for code in self.type.unique().tolist()}

    @property
    def surrogates(self) -> list[str]:
        """Those that have an edit here."""
        return list(dict.fromkeys(self.types[code].surrogate for code in self.type.unique().tolist()))

    def shifts(self, rewards: Tensor) -> Tensor:
        """What each edit does to `rewards`, which have an entry for each example."""
        return rewards[self.edited] - rewards[self.original]


def swap_limits(edits: Edits, rewards: Tensor) -> dict[str, float]:
    """By surrogate, the most that a swap's shift counts for. A few, as of "Paris is in France", are not neutral."""
    swaps = edits.where(lambda each: each.is_swap)
    sizes = {name: swaps.of(name).shifts(rewards).abs() for name in swaps.surrogates}
    return {name: USUAL_SHIFTS * float(np.quantile(own, 0.75)) + 1e-9 for name, own in sizes.items()}
