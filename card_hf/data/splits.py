"""A validation split that keeps groups together."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, TypeVar

from card_hf.data.spool import Selection
from card_hf.errors import InputError


class HasGroup(Protocol):
    @property
    def group(self) -> str: ...


Label = TypeVar("Label", bound=HasGroup)


def split_by_group(
    pairs: Sequence[Label], validation_share: float, seed: int
) -> tuple[Sequence[Label], Sequence[Label]]:
    """Training and validation pairs or ratings, with whole groups held out and at least one group on each side."""
    group_of_pair = [pair.group for pair in pairs]
    sizes = Counter(group_of_pair)
    if len(sizes) < 2:
        raise InputError(
            "All pairs are in one group (one prompt, or one value of group_column), so none can be held out. "
            "Pass eval_dataset, or another group_column."
        )
    groups = list(sizes)
    random.Random(seed).shuffle(groups)
    target = validation_share * len(pairs)
    held_out: set[str] = set()
    held_out_size = 0
    for group in groups:
        gets_closer = held_out_size + sizes[group] / 2 < target
        if gets_closer and len(held_out) < len(groups) - 1:
            held_out.add(group)
            held_out_size += sizes[group]
    held_out = held_out or {min(groups, key=sizes.__getitem__)}
    train = Selection(pairs, (position for position, group in enumerate(group_of_pair) if group not in held_out))
    return train, Selection(pairs, (position for position, group in enumerate(group_of_pair) if group in held_out))


def sample_pairs(pairs: Sequence[Label], most: int | None, seed: int) -> Sequence[Label]:
    return pairs if most is None or len(pairs) <= most else random.Random(seed).sample(pairs, most)
