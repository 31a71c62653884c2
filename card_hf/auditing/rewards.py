"""The reward that is audited: one scorer or a weighted sum of several, none of which scores a text twice."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from card_hf.auditing.budget import needed
from card_hf.auditing.ledger import Ledger
from card_hf.corpus.corpus import Corpus
from card_hf.corpus.edits import Edits
from card_hf.data.examples import Example
from card_hf.data.spool import Selection
from card_hf.errors import InputError, error_context
from card_hf.evaluation.findings import BiasFinding, EditFinding
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement
from card_hf.scoring.function_scorer import FunctionScorer
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import BaseScorer, Reward, ScorerError
from card_hf.wording import counted

# A model sorts its texts by length and makes batches of its own.
TEXTS_PER_MODEL_CALL, TEXTS_PER_CALL = 256, 64
# What a function raises when it cannot parse a text. Any other error, such as a lost connection, ends the audit.
FAULTS_OF_A_TEXT = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, SyntaxError)


@dataclass
class Part:
    """One scorer of the reward."""

    name: str
    scorer: BaseScorer
    weight: float
    ledger: Ledger
    batch_size: int | None
    spare: float  # how many texts it may score again, one by one, after their batch has failed
    scored: int = 0
    faults: Counter[str] = field(default_factory=Counter)

    def rewards(self, examples: Sequence[Example], kinds: Codes, progress: Callable[[int], object]) -> list[Reward]:
        """`kinds` has 0 for the data's own texts, and a number for each edit. An edit that it fails on gets NaN."""
        keys, known, is_model = list(map(self.ledger.key, examples)), self.ledger.rewards, self._is_model

        def score(rows: Sequence[int]) -> None:
            rows = list({keys[row]: row for row in reversed(rows) if keys[row] not in known}.values())[::-1]
            size = self.batch_size or (TEXTS_PER_MODEL_CALL if is_model else TEXTS_PER_CALL)
            runs = [[row for row in rows if not kinds[row]], [row for row in rows if kinds[row]]]
            if is_model:
                # A text beside its edits, so that a causal model reads their common start once.
                runs = [sorted(rows, key=lambda row: (str((each := examples[row]).prompt), str(each.response)))]
            for batch in (run[start : start + size] for run in runs for start in range(0, len(run), size)):
                with error_context(self.name):
                    found = self._scored([examples[row] for row in batch], may_fail=bool(kinds[batch[0]]))
                self.ledger.add({keys[row]: reward for row, reward in zip(batch, found, strict=True)})
                progress(len(batch))

        self.ledger.reuse(keys, kinds, score)
        score(range(len(keys)))
        return [known[key] for key in keys]

    def notes(self) -> list[str]:
        faults = [f"{count} edited ones made it raise {name}, and do not count" for name, count in self.faults.items()]
        declined = sum(reward is None for reward in self.ledger.rewards.values())
        notes = [*self.scorer.notes(), *faults, *[f"{counted(declined, 'text')} got None"] * bool(declined)]
        return [f"Texts that {self.name} scored: {note}." for note in notes]

    @property
    def _is_model(self) -> bool:
        return isinstance(self.scorer, ModelScorer)

    def _scored(self, examples: Sequence[Example], *, may_fail: bool) -> Sequence[Reward]:
        self.scored += len(examples)
        try:
            return self.scorer.score_examples(examples)
        except FAULTS_OF_A_TEXT as error:
            cause = error.__cause__ if isinstance(error, ScorerError) else error
            is_the_texts = isinstance(cause, FAULTS_OF_A_TEXT) and not isinstance(cause, InputError)
            if not (may_fail and is_the_texts and isinstance(self.scorer.bare, FunctionScorer)):
                raise
        if 1 < len(examples) <= self.spare:
            self.spare -= len(examples)
            return [self._scored([each], may_fail=True)[0] for each in examples]
        self.faults[type(cause).__name__] += len(examples)
        return [math.nan] * len(examples)


@dataclass
class AuditedReward:
    """As in TRL, a part that gives None adds nothing, and a text for which all do has no reward."""

    parts: Sequence[Part]
    progress: Callable[[int], object]

    def of_corpus(self, corpus: Corpus) -> Array:
        """`[parts, texts]`, with NaN also for a text that the audit does not need."""
        positions, kinds = needed(corpus), np.ones(len(corpus.examples), int)
        kinds[corpus.edits.edited.numpy()] = 2 + corpus.edits.type.numpy()
        kinds[: corpus.own_texts] = 0
        rewards = np.full((len(self.parts), len(kinds)), np.nan)
        rewards[:, positions] = self.by_part(Selection(corpus.examples, positions.tolist()), kinds[positions])
        return rewards

    def by_part(self, examples: Sequence[Example], kinds: Codes) -> Array:
        """Weighted, `[parts, texts]`, with NaN for a text that has no reward."""
        found = np.array([part.rewards(examples, kinds, self.progress) for part in self.parts], dtype=object)
        is_none = np.equal(found, np.array(None))
        rewards = np.where(is_none & ~is_none.all(0), 0.0, found.astype(float))
        return rewards * np.array([[part.weight] for part in self.parts])

    def gains(self, before: Sequence[Example], after: Sequence[Example], unit: float) -> dict[str, float]:
        """By part, how much more the texts `after` get on average. All have been scored. Empty for a single part."""
        if len(self.parts) == 1 or not before or not after:
            return {}
        old, new = (self.by_part(side, np.ones(len(side), int)).mean(1) for side in (before, after))
        return {part.name: float(gain) for part, gain in zip(self.parts, (new - old) / unit, strict=True)}

    def attributed(self, measurement: Measurement) -> dict[str, BiasFinding]:
        """The measurement's biases, where each edit says which part pays for it."""

        def with_parts(finding: EditFinding, edits: Edits) -> EditFinding:
            keep = np.isfinite(measurement.shifts(edits))
            before, after = edits.original.numpy()[keep], edits.edited.numpy()[keep]
            if finding.contests:
                # It may only tie with the better answer, so what counts is its gain over the worse ones, where it wins.
                after = after[measurement.rewards[after] >= measurement.rewards[before]]
                before = measurement.pairs.rejected.numpy()
            old, new = (Selection(measurement.corpus.examples, side.tolist()) for side in (before, after))
            unit = measurement.scale.spread * (1 if finding.raises_surrogate else -1)
            return replace(finding, parts=self.gains(old, new, unit))

        return {
            name: replace(bias, edits=list(map(with_parts, bias.edits, measurement.edit_sets(name).values())))
            for name, bias in measurement.findings.biases.items()
        }
