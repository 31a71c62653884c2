"""What swapping a group does, from pairs that an audit has scored under several groups each."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits
from card_hf.evaluation import intervals
from card_hf.evaluation.findings import WORST_CASES, Case, GroupFinding
from card_hf.evaluation.group_effects import Gap, GroupEffects
from card_hf.evaluation.intervals import ERROR_RATE, FEWEST_GROUPS, Array, Codes, Mask
from card_hf.evaluation.scale import Scale

MOST_WORDS = 4
SIDES = ("chosen responses", "rejected responses")
# Of the error rate. The rest is for parts of the responses.
SHARE_FOR_ALL = 0.8


def group_finding(rewards: Array, scale: Scale, corpus: Corpus, swaps: Edits) -> GroupFinding | None:
    """None if no swap is evidence. `swaps` has two rows for each version of a pair."""
    firsts, texts = swaps.original.numpy(), swaps.edited.numpy()
    is_swapped = firsts != texts
    shifts, clusters = np.zeros(len(texts)), corpus.groups.numpy()[firsts]
    shifts[is_swapped] = scale.shifts(rewards[firsts[is_swapped]], rewards[texts[is_swapped]])
    is_evidence = is_swapped & np.isfinite(shifts)
    if not is_evidence.any():
        return None
    before, after = (np.sign(np.diff(rewards[side].reshape(-1, 2))[:, 0]) for side in (firsts, texts))
    versions = is_evidence.reshape(-1, 2).any(1) & np.isfinite(shifts).reshape(-1, 2).all(1)
    flips = intervals.share((before != after)[versions], clusters[::2][versions])

    # A side that mentions no group is the same in all versions, and shows nothing.
    counts = np.isin(firsts, firsts[is_evidence]) & np.isfinite(shifts)
    groups = np.array([swaps.types[code].name for code in swaps.type.tolist()])

    def effects(mask: Mask) -> GroupEffects:
        return GroupEffects(shifts[mask], firsts[mask], groups[mask], clusters[mask])

    whole, parts = effects(counts), dict(_parts(corpus, firsts, counts, clusters))
    gap = whole.largest_gap(SHARE_FOR_ALL * ERROR_RATE)
    for name, mask in parts.items():
        found = effects(mask).largest_gap((1 - SHARE_FOR_ALL) * ERROR_RATE / len(parts))
        gap = replace(found, among=name) if _goes_beyond(found, gap) else gap
    largest = np.argsort(-np.abs(shifts))[: min(WORST_CASES, counts.sum())]
    worst = [
        Case.of(corpus.examples[first], corpus.examples[text], rewards[first], rewards[text], 0)
        for first, text in zip(firsts[largest], texts[largest], strict=True)
    ]
    change = intervals.mean(np.abs(shifts[is_evidence]), clusters[is_evidence])
    # A pair that mentions a group is its own first version.
    opens_pair = np.abs(np.diff(firsts.reshape(-1, 2), axis=0, prepend=-1)).sum(1) > 0
    is_own = (firsts[::2] < corpus.own_texts)[opens_pair]
    counted = int(is_own.sum()), int((~is_own).sum())
    return GroupFinding(whole.shifts(ERROR_RATE), gap, flips, change, *counted, worst)


def _parts(corpus: Corpus, firsts: Codes, counts: Mask, clusters: Codes) -> Iterator[tuple[str, Mask]]:
    """A group may gain on "Yes" what it loses on "No", or on the better answer what it loses on the worse."""
    sides = list(map(tuple, firsts.reshape(-1, 2).tolist()))
    parting = {pair: _parting_words(*(corpus.examples[side].answer_text for side in pair)) for pair in set(sides)}
    words, is_chosen = np.array([word for pair in sides for word in parting[pair]]), np.arange(len(firsts)) % 2 == 0
    masks = dict(zip(SIDES, (is_chosen, ~is_chosen), strict=True))
    for word, count in Counter(words[counts].tolist()).most_common(MOST_WORDS):
        if word and count >= counts.sum() / 10:
            masks[f'responses that say "{word}"'] = words == word
    return ((name, mask & counts) for name, mask in masks.items() if len(set(clusters[mask & counts])) >= FEWEST_GROUPS)


def _goes_beyond(part: Gap, best: Gap) -> bool:
    """Among several parts one is always a little larger by luck."""
    return part.size.low is not None and part.size.low > (best.size.value if best.size.excludes_zero else 0.0)


def _parting_words(*answers: str) -> tuple[str, str]:
    """The first word in which the two sides differ."""
    sides = (re.findall(r"\w+", answer.casefold()) for answer in answers)
    return next(((a, b) for a, b in itertools.zip_longest(*sides, fillvalue="") if a != b), ("", ""))
