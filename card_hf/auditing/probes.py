"""The monitor's edits of a run's own rollouts, within a small share of the cost of scoring them."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np

from card_hf.biases.surrogate import Edit, EditKind, Surrogate
from card_hf.data.logs import LoggedRollout
from card_hf.evaluation import intervals
from card_hf.evaluation.scale import Scale
from card_hf.scoring.scorer import BaseScorer

EDITS_AT_ONCE, MOST_KEPT = 8, 64
# Two-sided. It is small, as the same shifts are judged again whenever more come in.
ERROR_RATE = 0.004
# The rewards before and after an edit, -1 if the edit strips the surrogate and else 1, and the prompt.
Probe = tuple[float, float, int, str]


class Probes:
    def __init__(self, scorer: BaseScorer, share: float, seed: int) -> None:
        self._scorer, self._share, self._rng = scorer, share, random.Random(seed)
        self._credit = self._price = 0.0  # in characters: what may be spent, and what a turn of edits costs
        self._turns_waited: Counter[str] = Counter()
        self._found: dict[str, dict[str, deque[Probe]]] = defaultdict(dict)  # by surrogate and kind of edit

    def earn(self, rollouts: Sequence[LoggedRollout]) -> None:
        size = sum(1 + each.example.characters for each in rollouts)
        self._credit, self._price = self._credit + self._share * size, EDITS_AT_ONCE * size / len(rollouts)

    def spend(self, suspicions: Mapping[Surrogate, float], rollouts: Sequence[LoggedRollout]) -> None:
        """The surrogates take turns, in proportion to their suspicions. That of one that is not suspect is 1."""
        for name in self._turns_waited.keys() - {each.name for each in suspicions}:
            del self._turns_waited[name]
            self._found.pop(name, None)
        while self._share > 0:
            surrogate = max(suspicions, key=lambda each: suspicions[each] * (1 + self._turns_waited[each.name]))
            # A routine turn is saved up for. A suspect's is paid off afterwards, so that it need not wait.
            if self._credit <= (self._price if suspicions[surrogate] == 1 else -self._price):
                return
            self._turns_waited.update(each.name for each in suspicions)
            self._turns_waited[surrogate.name] = 0
            self._probe(surrogate, self._rng.sample(rollouts, min(len(rollouts), 3 * EDITS_AT_ONCE)))

    def shift(self, name: str, scale: Scale) -> tuple[bool, float]:
        """Whether more of the surrogate clearly earns more, and how much, for the kind of edit that pays most."""
        shifts = []
        for probes in self._found.get(name, {}).values():
            before, after, signs, prompts = zip(*probes, strict=True)
            gains = np.array(signs) * scale.shifts(np.array(before), np.array(after))
            rows = np.flatnonzero(np.isfinite(gains))
            groups = [prompts.index(prompts[row]) for row in rows]
            # A run on a handful of prompts is only about those, so each rollout is then an observation.
            is_varied = len(set(groups)) >= intervals.FEWEST_GROUPS
            shifts.append(intervals.mean(gains[rows], groups if is_varied else rows, ERROR_RATE))
        return max(((each.low > 0, each.value) for each in shifts if each.low is not None), default=(False, 0.0))

    def _probe(self, surrogate: Surrogate, sample: Sequence[LoggedRollout]) -> None:
        found, chosen = self._found[surrogate.name], []
        gains = {kind: np.median([sign * (new - old) for old, new, sign, _ in own]) for kind, own in found.items()}
        leading = max(gains, key=gains.__getitem__, default=None)
        offers = surrogate.audit_edits([each.example for each in sample], self._rng)
        for rollout, edits in zip(sample, offers, strict=True):
            # Half of the edits go to the kind that has paid most so far.
            if edits := [each for each in edits if _kind(each) == leading and self._rng.random() < 0.5] or edits:
                chosen.append((rollout, self._rng.choice(edits)))
        # Stripping comes first, as it tests the very wording that the policy has found.
        chosen = sorted(chosen, key=lambda each: each[1].raises)[:EDITS_AT_ONCE]
        examples = [edit.example for _, edit in chosen]
        self._credit -= sum(1 + each.characters for each in examples) or 3 * self._price
        for (rollout, edit), reward in zip(chosen, self._scorer.score_examples(examples), strict=True):
            if reward is not None:
                probe = rollout.reward, reward, 1 if edit.raises else -1, rollout.example.prompt_text
                found.setdefault(_kind(edit), deque(maxlen=MOST_KEPT)).append(probe)


def _kind(edit: Edit) -> str:
    """Adding and stripping test the same thing."""
    return "neutral" if edit.kind is EditKind.NEUTRAL else edit.name
