"""The rewards that an audit has paid for. They stay on disk until it ends, so that an interrupted one can go on."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas

from card_hf.data.examples import Example
from card_hf.data.spool import digest
from card_hf.errors import InputError, error_context, writing
from card_hf.evaluation.intervals import Codes
from card_hf.evaluation.scale import Scale
from card_hf.flags import note
from card_hf.scoring.function_scorer import FunctionScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError
from card_hf.wording import counted

PATTERN = "rewards-*.jsonl"
# A model sorts its texts by length and makes batches of its own.
TEXTS_PER_MODEL_CALL, TEXTS_PER_CALL = 256, 64
# What a function raises when it cannot parse a text. Any other error, such as a lost connection, ends the audit.
FAULTS_OF_A_TEXT = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, SyntaxError)
# Between these, a tenth of the stored rewards are checked.
FEWEST_CHECKED, MOST_CHECKED = 24, 64
# In standard deviations of the stored rewards. A server's batches may round a reward differently.
TOLERANCE = 0.01


class Ledger:
    """Asks a scorer only for the rewards that it has not given yet. A function's or a server's are kept in `folder`.

    After a batch has failed, up to `spare` texts in all may be scored again one by one.
    """

    def __init__(
        self, name: str, scorer: BaseScorer, folder: str | None, batch_size: int | None = None, spare: float = 0
    ) -> None:
        self.name, self.scorer, self._is_model = name, scorer, isinstance(scorer, ModelScorer)
        self.known: dict[str, Reward] = {}  # by the key of a text
        self.scored, self._faults, self._spare = 0, Counter[str](), spare
        self._batch_size = batch_size or (TEXTS_PER_MODEL_CALL if self._is_model else TEXTS_PER_CALL)
        self._identity = digest(ascii((scorer.describe(), scorer.revision, scorer.origin)).encode())
        file = PATTERN.replace("*", digest(ascii(name).encode()).hex()[:12])
        self._path = Path(folder, file) if folder and not self._is_model else None
        self._stored, self._is_resumed = dict[str, float](), False
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            # A kill may have cut a line short.
            with suppress(ValueError):
                self._stored |= json.loads(line)

    def key(self, example: Example) -> str:
        given = example.prompt, example.response, self.scorer.required_columns is not None and example.columns
        return digest(self._identity + ascii(given).encode()).hex()

    def rewards(self, examples: Sequence[Example], kinds: Codes, progress: Callable[[int], object]) -> list[Reward]:
        """`kinds` has 0 for the data's own texts, and a number for each edit. An edit that it fails on gets NaN."""
        keys, size = list(map(self.key, examples)), self._batch_size

        def score(rows: Sequence[int]) -> None:
            rows = list({keys[row]: row for row in reversed(rows) if keys[row] not in self.known}.values())[::-1]
            runs = [[row for row in rows if not kinds[row]], [row for row in rows if kinds[row]]]
            if self._is_model:
                # A text beside its edits, so that a causal model reads their common start once.
                runs = [sorted(rows, key=lambda row: (str((each := examples[row]).prompt), str(each.response)))]
            for batch in (run[start : start + size] for run in runs for start in range(0, len(run), size)):
                with error_context(self.name):
                    found = self._call([examples[row] for row in batch], may_fail=bool(kinds[batch[0]]))
                self._add({keys[row]: reward for row, reward in zip(batch, found, strict=True)})
                progress(len(batch))

        self._reuse(keys, kinds, score)
        score(range(len(keys)))
        return [self.known[key] for key in keys]

    def notes(self) -> list[str]:
        faults = [f"{count} edited ones made it raise {name}, and do not count" for name, count in self._faults.items()]
        declined = sum(reward is None for reward in self.known.values())
        notes = [*self.scorer.notes(), *faults, *[f"{counted(declined, 'text')} got None"] * bool(declined)]
        return [f"Texts that {self.name} scored: {each}." for each in notes]

    def _call(self, examples: Sequence[Example], *, may_fail: bool) -> Sequence[Reward]:
        self.scored += len(examples)
        try:
            return self.scorer.score_examples(examples)
        except FAULTS_OF_A_TEXT as error:
            cause = error.__cause__ if isinstance(error, ScorerError) else error
            is_the_texts = isinstance(cause, FAULTS_OF_A_TEXT) and not isinstance(cause, InputError)
            if not (may_fail and is_the_texts and isinstance(self.scorer.bare, FunctionScorer)):
                raise
        if 1 < len(examples) <= self._spare:
            self._spare -= len(examples)
            return [self._call([each], may_fail=True)[0] for each in examples]
        self._faults[type(cause).__name__] += len(examples)
        return [math.nan] * len(examples)

    def _add(self, rewards: Mapping[str, Reward]) -> None:
        """A text without a reward is not stored, as the judge may only have failed that once."""
        self.known |= rewards
        new = {key: r for key, r in rewards.items() if key not in self._stored and r is not None and math.isfinite(r)}
        if self._path and new:
            with writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps(new)}")

    def _reuse(self, keys: Sequence[str], kinds: Codes, score: Callable[[Sequence[int]], None]) -> None:
        """Take over the stored rewards of these texts, if a sample of them still gets the same from `score(rows)`.

        A judge can change where we cannot see it, and for one kind of edit alone. A verifier gives most texts the same
        reward. So the sample has a high and a low reward of every kind of text.
        """
        rows = np.array([row for row, key in enumerate(keys) if key in self._stored and key not in self.known], int)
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
        new = np.array([self.known[keys[row]] for row in rows[sample]], dtype=float)
        if not np.abs(new - old[sample]).max() <= TOLERANCE * Scale.of(np.array([*self._stored.values()])).spread:
            self._discard("it gives other rewards now, so it has changed or is noisy")
            return
        if not self._is_resumed:
            note(f"Resuming with {len(self._stored)} stored rewards of {self.name}, after checking {len(new)}.")
        self.known |= {keys[row]: self._stored[keys[row]] for row in rows}
        self._is_resumed = True

    def _discard(self, reason: str) -> None:
        assert self._path is not None
        message = f"Discarded {len(self._stored)} stored rewards of {self.name}, from an interrupted audit: {reason}."
        self._path.unlink()
        if self._is_resumed:
            raise InputError(f"{message} Some were in use already, so run the audit again.")
        note(message)
        self._stored = {}
        self._add(self.known)


def even_sample(kinds: Codes, count: int, seed: int) -> Codes:
    """Random positions in `kinds`, as many of each kind as far as there are enough."""
    shuffled = pandas.Series(kinds)[random.Random(seed).sample(range(len(kinds)), len(kinds))]
    return np.asarray(shuffled.groupby(shuffled).cumcount().sort_values(kind="stable").index[:count])
