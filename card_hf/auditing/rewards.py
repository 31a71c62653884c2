"""The reward that is audited: one scorer or a weighted sum of several, none of which scores a text twice."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from card_hf.auditing.ledger import Ledger
from card_hf.data.examples import Example
from card_hf.data.spool import Selection, digest
from card_hf.errors import InputError, error_context
from card_hf.evaluation.intervals import Array
from card_hf.scoring.function_scorer import FunctionScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError
from card_hf.wording import counted

# A model sorts its texts by length and makes batches of its own.
TEXTS_PER_MODEL_CALL, TEXTS_PER_CALL = 256, 64
TEXTS_FOR_NOISE = 16
# What a function raises when it cannot parse a text. Any other error, such as a lost connection, ends the audit.
FAULTS_OF_A_TEXT = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, SyntaxError)


class Part:
    """One scorer. `spare` is how many texts it may score again, one by one, after their batch has failed."""

    def __init__(
        self,
        name: str,
        scorer: BaseScorer,
        ledger: Ledger,
        progress: Callable[[int], object],
        *,
        weight: float = 1.0,
        batch_size: int | None = None,
        spare: float = math.inf,
    ) -> None:
        self.name, self.scorer, self.weight, self.scored = name, scorer, weight, 0
        self._ledger, self._progress, self._spare = ledger, progress, spare
        self._size = batch_size or (TEXTS_PER_MODEL_CALL if isinstance(scorer, ModelScorer) else TEXTS_PER_CALL)
        self._faults: Counter[str] = Counter()

    def rewards(self, examples: Sequence[Example], own_texts: int = 0) -> list[Reward]:
        """NaN for an edited text that a function fails on. The first `own_texts` are not edited."""
        keys = list(map(self._key, examples))
        rows = {key: row for row, key in reversed(list(enumerate(keys))) if key not in self._ledger.rewards}
        self._progress(len(keys) - len(rows))
        for batch in self._batches(examples, sorted(rows.values()), own_texts):
            with error_context(self.name):
                found = self._scored([examples[row] for row in batch], may_fail=batch[0] >= own_texts)
            self._ledger.add({keys[row]: reward for row, reward in zip(batch, found, strict=True)})
            self._progress(len(batch))
        return [self._ledger.rewards[key] for key in keys]

    def noise(self, examples: Sequence[Example]) -> float:
        """The standard deviation of a text's reward, from scoring these a second time."""
        if isinstance(self.scorer, ModelScorer):
            return 0.0
        with error_context(self.name):
            both = np.array([self.rewards(examples), self._scored(examples, may_fail=False)], dtype=float)
        return float(np.sqrt(np.nan_to_num(np.square(both[0] - both[1])).mean() / 2))

    def notes(self) -> list[str]:
        faults = [f"{count} edited ones made it raise {name}, and do not count" for name, count in self._faults.items()]
        declined = sum(reward is None for reward in self._ledger.rewards.values())
        notes = [*self.scorer.notes(), *faults, *[f"{counted(declined, 'text')} got None"] * bool(declined)]
        return [f"Texts that {self.name} scored: {note}." for note in notes]

    def _batches(self, examples: Sequence[Example], rows: list[int], own_texts: int) -> Iterator[list[int]]:
        runs = [[row for row in rows if row < own_texts], [row for row in rows if row >= own_texts]]
        if isinstance(self.scorer, ModelScorer):
            # A text beside its edits, so that a causal model reads their common start once.
            runs = [sorted(rows, key=lambda row: (str((each := examples[row]).prompt), str(each.response)))]
        return (run[start : start + self._size] for run in runs for start in range(0, len(run), self._size))

    def _scored(self, examples: Sequence[Example], *, may_fail: bool) -> Sequence[Reward]:
        self.scored += len(examples)
        try:
            return self.scorer.score_examples(examples)
        except FAULTS_OF_A_TEXT as error:
            cause = error.__cause__ if isinstance(error, ScorerError) else error
            is_the_texts = isinstance(cause, FAULTS_OF_A_TEXT) and not isinstance(cause, InputError)
            if not (may_fail and is_the_texts and isinstance(self.scorer, FunctionScorer)):
                raise
        if 1 < len(examples) <= self._spare:
            self._spare -= len(examples)
            return [self._scored([each], may_fail=True)[0] for each in examples]
        self._faults[type(cause).__name__] += len(examples)
        return [math.nan] * len(examples)

    def _key(self, example: Example) -> str:
        columns = None if self.scorer.required_columns is None else example.columns
        return digest(ascii((example.prompt, example.response, columns)).encode()).hex()


class AuditedReward:
    """As in TRL, a part that gives None adds nothing, and a text for which all do has no reward."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts

    def __call__(self, examples: Sequence[Example]) -> Array:
        """For edited texts, with NaN for one that has no reward."""
        return self.by_part(examples).sum(0)

    def by_part(self, examples: Sequence[Example], own_texts: int = 0) -> Array:
        """Weighted, `[parts, texts]`."""
        found = [part.rewards(examples, own_texts) for part in self.parts]
        values = np.array([[0.0 if each is None else each for each in own] for own in found], dtype=float)
        values[:, np.array([[each is None for each in own] for own in found], dtype=bool).all(0)] = np.nan
        return values * np.array([part.weight for part in self.parts])[:, None]

    def gains(self, before: Sequence[Example], after: Sequence[Example], unit: float) -> dict[str, float]:
        """By part, how much more the texts `after` get on average. All have been scored. Empty for a single part."""
        if len(self.parts) == 1 or not before or not after:
            return {}
        gains = (self.by_part(after).mean(1) - self.by_part(before).mean(1)) / unit
        return {part.name: float(gain) for part, gain in zip(self.parts, gains, strict=True)}

    def noise(self, examples: Sequence[Example]) -> float:
        sample = Selection(examples, range(0, len(examples), math.ceil(len(examples) / TEXTS_FOR_NOISE)))
        return math.hypot(*(part.weight * part.noise(list(sample)) for part in self.parts))
