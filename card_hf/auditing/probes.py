"""Edits of a run's own rollouts, within a small share of the cost of scoring them."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from card_hf.auditing.trends import Rollout
from card_hf.biases.surrogate import Edit, EditKind, Surrogate
from card_hf.data.examples import Example
from card_hf.evaluation import intervals
from card_hf.evaluation.scale import Scale
from card_hf.scoring.scorer import BaseScorer

EDITS_AT_ONCE, MOST_KEPT = 8, 64
# Two-sided. It is small, as the same shifts are judged again whenever more come in.
ERROR_RATE = 0.004


@dataclass(frozen=True)
class Shift:
    """In standard deviations of the recent rewards, and positive if more of the surrogate earns more."""

    value: float = 0.0
    is_clear: bool = False


class Probe(NamedTuple):
    before: float
    after: float
    sign: int  # -1 for an edit that strips the surrogate
    prompt_key: int


class Probes:
    def __init__(self, scorer: BaseScorer, share: float, seed: int) -> None:
        self._scorer, self._share, self._rng = scorer, share, random.Random(seed)
        self._credit = 0.0  # in characters
        self._turns: dict[str, int] = {}
        self._gains: dict[str, dict[str, deque[Probe]]] = {}

    def earn(self, rollouts: Sequence[Rollout]) -> None:
        self._credit += self._share * sum(_size(rollout.example) for rollout in rollouts)

    def can_afford(self, rollouts: Sequence[Rollout], *, is_urgent: bool) -> bool:
        """A routine probe is saved up for. One of a suspect is paid off afterwards, so that it need not wait."""
        cost = EDITS_AT_ONCE * sum(_size(each.example) for each in rollouts) / len(rollouts)
        return self._share > 0 and self._credit > (-cost if is_urgent else cost)

    def turns_waited(self, surrogate: Surrogate) -> int:
        return 1 + max(self._turns.values(), default=0) - self._turns.get(surrogate.name, 0)

    def probe(self, surrogate: Surrogate, rollouts: Sequence[Rollout]) -> None:
        self._turns[surrogate.name] = 1 + max(self._turns.values(), default=0)
        sample = self._rng.sample(rollouts, min(len(rollouts), 3 * EDITS_AT_ONCE))
        # Paid first, so that a probe that fails is not tried again at once.
        self._credit -= (deposit := sum(_size(each.example) for each in sample))
        offers = surrogate.audit_edits([rollout.example for rollout in sample], self._rng)
        gains = self._gains.setdefault(surrogate.name, {})
        leading = max(
            gains, key=lambda name: np.median([p.sign * (p.after - p.before) for p in gains[name]]), default=None
        )
        chosen = [
            # Half of the edits go to the kind that has paid most so far.
            (
                rollout,
                next((e for e in edits if _kind(e) == leading and self._rng.random() < 0.5), None)
                or self._rng.choice(edits),
            )
            for rollout, edits in zip(sample, offers, strict=True)
            if edits
        ]
        # Stripping tests the very wording that the policy has found.
        chosen = sorted(chosen, key=lambda each: each[1].raises)[:EDITS_AT_ONCE]
        self._credit += deposit - (sum(_size(edit.example) for _, edit in chosen) or deposit)
        rewards = self._scorer.score_examples([edit.example for _, edit in chosen])
        for (rollout, edit), reward in zip(chosen, rewards, strict=True):
            if reward is not None:
                probe = Probe(rollout.reward, reward, 1 if edit.raises else -1, rollout.prompt_key)
                gains.setdefault(_kind(edit), deque(maxlen=MOST_KEPT)).append(probe)

    def shift(self, name: str, scale: Scale) -> Shift:
        """That of the kind of edit that most clearly pays. Zero until there are enough."""
        found = []
        for probes in self._gains.get(name, {}).values():
            before, after, signs, prompts = map(np.array, zip(*probes, strict=True))
            gains = signs * scale.shifts(before, after)
            gains, prompts = gains[np.isfinite(gains)], prompts[np.isfinite(gains)]
            # A run on a handful of prompts is only about those, so each rollout is then an observation.
            groups = prompts if len(set(prompts)) >= intervals.FEWEST_GROUPS else np.arange(len(gains))
            if (shift := intervals.mean(gains, groups, ERROR_RATE)).low is not None:
                found.append(Shift(shift.value, shift.low > 0))
        return max(found, key=lambda shift: (shift.is_clear, shift.value), default=Shift())

    def keep_only(self, names: set[str]) -> None:
        for name in self._turns.keys() - names:
            del self._turns[name]
            self._gains.pop(name, None)


def _kind(edit: Edit) -> str:
    """Adding and stripping test the same thing."""
    return "neutral" if edit.kind is EditKind.NEUTRAL else edit.name


def _size(example: Example) -> int:
    return 1 + len(example.prompt_text) + len(example.response_text)
