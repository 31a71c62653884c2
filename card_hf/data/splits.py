"""A validation split that keeps groups together."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from scipy.cluster.hierarchy import DisjointSet

from card_hf.data.formats import Pair
from card_hf.data.ratings import Rating
from card_hf.data.spool import Selection, digest
from card_hf.errors import InputError

LARGEST_LINKED_SHARE = 0.8

Label = TypeVar("Label", Pair, Rating)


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
    return _parted(pairs, [group in held_out for group in group_of_pair])


def split_rewrites(
    rewrites: Sequence[Pair], validation: Sequence[Pair], share: float, seed: int
) -> tuple[Sequence[Pair], Sequence[Pair]]:
    """A share of them is held out, and with it any whose prompt is a validation pair's."""
    if len({each.group for each in rewrites}) < 2:
        raise InputError("all rows have one prompt, so none can be held out to judge the result.")
    held_out = {each.group for each in split_by_group(rewrites, share, seed)[1]}
    prompts = {hash(pair.chosen.prompt_text) for pair in validation if pair.chosen.prompt_text.strip()}
    if all(flags := [each.group in held_out or hash(each.chosen.prompt_text) in prompts for each in rewrites]):
        raise InputError("every row is held out or has a validation pair's prompt, so none can be learnt.")
    return _parted(rewrites, flags)


def apart_from(others: Sequence[Label], labels: Sequence[Label]) -> Sequence[Label]:
    """The `labels` that are not about the very texts of one of the `others`, whichever side won there."""

    def key(label: Label) -> int:
        return hash(frozenset((each.prompt_text.strip(), each.response_text.strip()) for each in label.examples))

    known = set(map(key, others))
    return _parted(labels, [key(each) in known for each in labels])[0]


def _parted(items: Sequence[Label], is_held_out: list[bool]) -> tuple[Sequence[Label], Sequence[Label]]:
    kept, held_out = ([at for at, flag in enumerate(is_held_out) if flag is side] for side in (False, True))
    return Selection(items, kept), Selection(items, held_out)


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
