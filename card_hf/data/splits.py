"""A validation split that keeps groups together."""

import random
from collections import Counter
from typing import Protocol, TypeVar

from card_hf.errors import InputError


class HasGroup(Protocol):
    @property
    def group(self) -> str: ...


Label = TypeVar("Label", bound=HasGroup)


def split_by_group(pairs: list[Label], validation_share: float, seed: int) -> tuple[list[Label], list[Label]]:
    """Training and validation pairs or ratings, with whole groups held out and at least one group on each side."""
    sizes = Counter(pair.group for pair in pairs)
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
    return [pair for pair in pairs if pair.group not in held_out], [pair for pair in pairs if pair.group in held_out]
