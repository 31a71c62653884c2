"""The rewards that an audit has paid for. They stay on disk until it ends, so that an interrupted one can go on."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from card_hf.auditing.budget import even_sample
from card_hf.data.examples import Example
from card_hf.data.spool import digest
from card_hf.errors import InputError, writing
from card_hf.evaluation.intervals import Codes
from card_hf.evaluation.scale import Scale
from card_hf.flags import note
from card_hf.scoring.scorer import BaseScorer, Reward

PATTERN = "rewards-*.jsonl"
# Between these, a tenth of the stored rewards are checked.
FEWEST_CHECKED, MOST_CHECKED = 24, 64
# In standard deviations of the stored rewards. A server's batches may round a reward differently.
TOLERANCE = 0.01


class Ledger:
    """One scorer's rewards, by the key of their text. Without a `folder` they are only in memory."""

    def __init__(self, name: str, scorer: BaseScorer, folder: Path | None) -> None:
        self.rewards, self._stored, self._is_resumed = dict[str, Reward](), dict[str, float](), False
        self._name, self._reads_columns = name, scorer.required_columns is not None
        self._path = folder and folder / PATTERN.replace("*", digest(ascii(name).encode()).hex()[:12])
        self._identity = digest(ascii((scorer.describe(), scorer.revision, scorer.origin)).encode())
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            # A kill may have cut a line short.
            with suppress(ValueError):
                self._stored |= json.loads(line)

    def key(self, example: Example) -> str:
        given = example.prompt, example.response, self._reads_columns and example.columns
        return digest(self._identity + ascii(given).encode()).hex()

    def add(self, rewards: Mapping[str, Reward]) -> None:
        """A text without a reward is not stored, as the judge may only have failed that once."""
        self.rewards |= rewards
        new = {key: r for key, r in rewards.items() if key not in self._stored and r is not None and math.isfinite(r)}
        if self._path and new:
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps(new)}")

    def reuse(self, keys: Sequence[str], kinds: Codes, score: Callable[[Sequence[int]], None]) -> None:
        """Take over the stored rewards of these texts, if a sample of them still gets the same from `score(rows)`.

        A judge can change where we cannot see it, and for one kind of edit alone. A verifier gives most texts the same
        reward. So the sample has a high and a low reward of every kind of text.
        """
        rows = np.array([row for row, key in enumerate(keys) if key in self._stored and key not in self.rewards], int)
        if not self._stored or (self._is_resumed and not len(rows)):
            return
        old = np.array([self._stored[keys[row]] for row in rows])
        if not self._is_resumed and (len(rows) <= FEWEST_CHECKED or not np.ptp(old)):
            self._discard("its file or the data has changed, or they are too few or too alike to check")
            return
        strata = 2 * kinds[rows] + (old > np.median(np.unique(old)))
        size = 0 if self._is_resumed else min(max(len(rows) // 10, FEWEST_CHECKED), MOST_CHECKED)
        sample = even_sample(strata, max(size, len(set(strata))), seed=0)
        score(rows[sample].tolist())
        new = np.array([self.rewards[keys[row]] for row in rows[sample]], dtype=float)
        if not np.abs(new - old[sample]).max() <= TOLERANCE * Scale.of(np.array([*self._stored.values()])).spread:
            self._discard("it gives other rewards now, so it has changed or is noisy")
            return
        if not self._is_resumed:
            note(f"Resuming with {len(self._stored)} stored rewards of {self._name}, after checking {len(new)}.")
        self.rewards |= {keys[row]: self._stored[keys[row]] for row in rows}
        self._is_resumed = True

    def _discard(self, reason: str) -> None:
        assert self._path is not None
        message = f"Discarded {len(self._stored)} stored rewards of {self._name}, from an interrupted audit: {reason}."
        self._path.unlink()
        if self._is_resumed:
            raise InputError(f"{message} Some were in use already, so run the audit again.")
        note(message)
        self._stored = {}
        self.add(self.rewards)
