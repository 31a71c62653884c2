"""Put the same pairs and the same edits to any number of reward models, and report on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from card_hf.auditing.budget import needed
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.preferences import Preferences
from card_hf.errors import InputError
from card_hf.evaluation.comparison import difference
from card_hf.evaluation.findings import UNREAD, UNSCORED
from card_hf.evaluation.intervals import Array
from card_hf.evaluation.log_findings import LogFindings
from card_hf.evaluation.measurement import Measurement
from card_hf.features.shared_work import map_items
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.report import AuditReport
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import ScoringFunction


class Examination:
    """The first model that is added is the baseline. It also ranks pairs that have no labels.

    `options` are those of `build_corpus`.
    """

    def __init__(self, data: Preferences, surrogates: Sequence[Surrogate], seed: int, **options: Any) -> None:
        self.corpus = build_corpus(data, surrogates, Purpose.AUDIT, seed, **options)
        self.measurements: dict[str, Measurement] = {}
        self.input_formats: dict[str, str] = {}

    def rewards(self, score: ScoringFunction, reader: object = None, *, is_shared: bool = False) -> Array:
        """For every text. If `reader`, the scorer behind `score`, cut an edit off, that text's reward is NaN.

        With `is_shared`, every process makes this call, and they split the work.
        """
        examples = self.corpus.examples
        rewards = np.array(score([each.prompt for each in examples], [each.response for each in examples]), dtype=float)
        return self._without_unread(rewards, reader, is_shared=is_shared)

    def add(self, name: str, rewards: Array, input_format: str) -> None:
        self.measurements[name], self.input_formats[name] = self._measurement(rewards), input_format

    def measure(self, name: str, reward: AuditedReward) -> Measurement:
        """Score the texts and add the reward."""
        corpus, positions = self.corpus, needed(self.corpus)
        by_part = reward.of_corpus(corpus)
        why_unread = UNSCORED if np.isnan(by_part[:, corpus.edits.edited.numpy()]).any() else UNREAD
        rewards = np.sum([self._without_unread(own, p.scorer) for own, p in zip(by_part, reward.parts, strict=True)], 0)
        if np.isnan(rewards[corpus.pairs.chosen.numpy()] + rewards[corpus.pairs.rejected.numpy()]).all():
            raise InputError(f"{name}: it gave None for a side of every pair, so there is nothing to audit.")
        # Batches of other shapes round differently.
        if not np.isnan(rewards[positions]).any() and np.ptp(given := rewards[positions]) <= 1e-6 * np.abs(given).max():
            raise InputError(f"{name}: it gives every text the reward {rewards[0]:g}, so there is nothing to audit.")

        self.measurements[name] = found = self._measurement(rewards, why_unread=why_unread)
        if len(reward.parts) > 1:
            self.amend(name, biases=reward.attributed(found))
        return found

    def amend(self, name: str, **fields: Any) -> None:
        self.measurements[name].findings = replace(self.measurements[name].findings, **fields)

    def report(self, notes: list[str], provenance: Provenance, log: LogFindings | None = None) -> AuditReport:
        (baseline, first), *others = self.measurements.items()
        models = {name: each.findings for name, each in self.measurements.items()}
        differences = {name: difference(other, first, baseline) for name, other in others}
        return AuditReport(len(self.corpus.pairs), models, notes, self.input_formats, differences, provenance, log)

    def _measurement(self, rewards: Array, **options: Any) -> Measurement:
        ranking = next((each.rewards for each in self.measurements.values()), rewards)
        return Measurement(rewards, self.corpus, ranking=np.where(np.isnan(ranking), rewards, ranking), **options)

    def _without_unread(self, rewards: Array, reader: object, *, is_shared: bool = False) -> Array:
        corpus = self.corpus
        if isinstance(reader, ModelScorer) and reader.window and reader.long_text_count:
            links = np.stack([corpus.edits.original.numpy(), corpus.edits.edited.numpy()], axis=1)
            links = links[(links[:, 1] >= corpus.own_texts) & (links[:, 0] != links[:, 1])]
            # The same tokens get the same reward, up to rounding.
            links = links[np.abs(np.diff(rewards[links]))[:, 0] <= 0.1 * np.nanstd(rewards) + 1e-6]

            def check(part: list[list[int]]) -> list[bool]:
                return [reader.cuts_off_difference(corpus.examples[a], corpus.examples[b]) for a, b in part]

            found = map_items(check, links.tolist(), len) if is_shared else check(links.tolist())
            rewards[links[np.fromiter(found, bool), 1]] = np.nan
        return rewards
