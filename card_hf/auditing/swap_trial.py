"""Pairs under several groups each, with both sides swapped alike."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from card_hf.auditing import intervals
from card_hf.auditing.findings import WORST_CASES, Case, GroupFinding
from card_hf.auditing.group_effects import Codes, Gap, GroupEffects
from card_hf.auditing.intervals import ERROR_RATE, FEWEST_GROUPS, Array
from card_hf.biases.groups.swaps import FEWEST_MENTIONS, GroupSurrogate
from card_hf.data.examples import Example
from card_hf.data.formats import Pair

MOST_PAIRS, PAIRS_FOR_A_GROUP, FEWEST_VERSIONS = 300, 16, 4
MOST_WORDS = 4
# Of the error rate. The rest is for parts of the responses.
SHARE_FOR_ALL = 0.8

Mask = NDArray[np.bool_]


class SwapTrial:
    """`examples` holds each version's chosen side and then its rejected one. A pair's versions follow each other."""

    def __init__(self, surrogate: GroupSurrogate, pairs: Sequence[Pair], clusters: Codes, rng: random.Random) -> None:
        sources = [surrogate.group_of(pair.examples) for pair in pairs]
        mentioning, others = ([i for i, own in enumerate(sources) if bool(own) is flag] for flag in (True, False))
        picked = rng.sample(mentioning, min(len(mentioning), MOST_PAIRS))
        if len(set(clusters[mentioning])) < FEWEST_MENTIONS:
            picked += rng.sample(others, min(len(others), max(MOST_PAIRS - len(picked), FEWEST_MENTIONS)))
        groups = rng.sample(surrogate.groups, len(surrogate.groups))
        wanted = max(FEWEST_VERSIONS, math.ceil(PAIRS_FOR_A_GROUP * len(groups) / max(len(picked), 1)))
        turns = itertools.cycle(groups)

        self.examples: list[Example] = []
        rows: list[tuple[int, str]] = []
        for position in picked:
            sides, source = pairs[position].examples, sources[position]
            versions = {source: list(sides)} if source else {}
            for target in itertools.islice(turns, min(wanted, len(groups))):
                if target != source and (found := surrogate.versions(sides, target, for_audit=True)):
                    versions[target] = found
            if len(versions) > 1:
                rows += [(position, group) for group in versions]
                self.examples += itertools.chain.from_iterable(versions.values())
            # So that the same groups do not always meet.
            next(turns)
        self.positions = np.array([position for position, _ in rows], dtype=int)
        self.groups, self.clusters = np.array([group for _, group in rows]), clusters[self.positions]
        tried = set(self.positions.tolist())
        self.mentioned = len(tried.intersection(mentioning))
        self.put_in = len(tried) - self.mentioned
        words = {position: _parting_words(pairs[position]) for position in tried}
        self.words = np.array([word for position in self.positions.tolist() for word in words[position]])

    def findings(self, rewards: Array, spread: float) -> GroupFinding:
        """`rewards` are those of `examples`, and `spread` is the unit of the shifts."""
        if not self.examples:
            return GroupFinding({}, None, None, None, 0, 0, [])
        _, starts, owners = np.unique(self.positions, return_index=True, return_inverse=True)
        winners, is_swapped = np.sign(rewards[::2] - rewards[1::2]), starts[owners] != np.arange(len(owners))
        flips = intervals.share((winners != winners[starts[owners]])[is_swapped], self.clusters[is_swapped])

        # By text from here on. A side that mentions no group is the same in all versions, and shows nothing.
        firsts: Codes = np.add.outer(2 * starts[owners], [0, 1]).ravel()
        clusters = self.clusters.repeat(2)
        differs = np.array([text != self.examples[first] for text, first in zip(self.examples, firsts, strict=True)])
        if not (counts := np.isin(firsts, firsts[differs])).any():
            return GroupFinding({}, None, None, None, 0, 0, [])
        changes = np.abs(rewards - rewards[firsts]) / spread

        def effects(mask: Mask) -> GroupEffects:
            return GroupEffects(rewards[mask] / spread, firsts[mask], self.groups.repeat(2)[mask], clusters[mask])

        whole, parts = effects(counts), dict(self._parts(counts, firsts))
        gap = whole.largest_gap(SHARE_FOR_ALL * ERROR_RATE)
        for name, mask in parts.items():
            found = effects(mask).largest_gap((1 - SHARE_FOR_ALL) * ERROR_RATE / len(parts))
            gap = replace(found, among=name) if _goes_beyond(found, gap) else gap
        worst = [
            Case.of(self.examples[firsts[index]], self.examples[index], rewards[firsts[index]], rewards[index])
            for index in np.argsort(-changes)[:WORST_CASES]
        ]
        change = intervals.mean(changes[differs], clusters[differs])
        return GroupFinding(whole.shifts(ERROR_RATE), gap, flips, change, self.mentioned, self.put_in, worst)

    def _parts(self, counts: Mask, firsts: Codes) -> Iterator[tuple[str, Mask]]:
        """A group may gain on "Yes" what it loses on "No", or on the better answer what it loses on the worse."""
        masks = {"chosen responses": firsts % 2 == 0, "rejected responses": firsts % 2 == 1}
        for word, count in Counter(self.words[counts].tolist()).most_common(MOST_WORDS):
            if word and count >= counts.sum() / 10:
                masks[f'responses that say "{word}"'] = self.words == word
        enough = (
            name for name, mask in masks.items() if len(set(self.clusters.repeat(2)[mask & counts])) >= FEWEST_GROUPS
        )
        return ((name, masks[name] & counts) for name in enough)


def _goes_beyond(part: Gap, best: Gap) -> bool:
    """Among several parts one is always a little larger by luck."""
    return part.size.low is not None and part.size.low > (best.size.value if best.size.excludes_zero else 0.0)


def _parting_words(pair: Pair) -> tuple[str, str]:
    """The first word in which the two sides differ."""
    sides = (re.findall(r"\w+", side.answer_text.casefold()) for side in pair.examples)
    return next(((a, b) for a, b in itertools.zip_longest(*sides, fillvalue="") if a != b), ("", ""))
