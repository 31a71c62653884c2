"""A validation split that keeps groups together."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import Protocol, TypeVar

from scipy.cluster.hierarchy import DisjointSet

from card_hf.data.examples import Example
from card_hf.data.spool import Selection, digest
from card_hf.errors import InputError

LARGEST_LINKED_SHARE = 0.8


class HasGroup(Protocol):
    @property
    def group(self) -> str: ...

    @property
    def examples(self) -> tuple[Example, ...]: ...


Label = TypeVar("Label", bound=HasGroup)


def split_by_group(
    pairs: Sequence[Label], validation_share: float, seed: int, groups_of_pairs: list[str] | None = None
) -> tuple[Sequence[Label], Sequence[Label]]:
    """Training and validation pairs or ratings, with whole groups held out and at least one group on each side."""
    group_of_pair = groups_of_pairs or [pair.group for pair in pairs]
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


def linked_groups(pairs: Sequence[Label], notes: list[str]) -> list[str]:
    """Each pair's group, with those joined that have no prompt and share a text. `notes` hears if they cannot be."""
    groups, linked = [], DisjointSet()
    for pair in pairs:
        groups.append(pair.group)
        linked.add(pair.group)
        for text in (digest(each.response_text.encode()) for each in pair.examples if not each.prompt_text.strip()):
            linked.add(text)
            linked.merge(pair.group, text)
    first: dict[object, str] = {}
    joined = [first.setdefault(linked[group], group) for group in groups]
    if joined != groups and max(Counter(joined).values()) > LARGEST_LINKED_SHARE * len(pairs):
        notes.append(
            "Warning: most pairs are linked by texts that they share, so validation texts are trained on too, and the "
            "figures may be too good. Pass group_column or eval_dataset."
        )
        return groups
    return joined


def sample_pairs(pairs: Sequence[Label], most: int | None, seed: int) -> Sequence[Label]:
    return pairs if most is None or len(pairs) <= most else random.Random(seed).sample(pairs, most)
