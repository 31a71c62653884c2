"""Put the same pairs and the same edits to any number of reward models, and report on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from card_hf.auditing.ledger import even_sample
from card_hf.auditing.rewards import AuditedReward
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.preferences import Preferences
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.evaluation.comparison import difference
from card_hf.evaluation.findings import UNREAD, UNSCORED
from card_hf.evaluation.intervals import Array, Codes
from card_hf.evaluation.measurement import Measurement
from card_hf.features.shared_work import map_items
from card_hf.reporting.provenance import Provenance
from card_hf.reporting.report import AuditReport
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import ScoringFunction

# Of a budget, the most that goes to texts other than the edits.
UNEDITED_SHARE = 0.35


class Examination:
    """The first model that is added is the baseline. It also ranks pairs that have no labels.

    `options` are those of `build_corpus`.
    """

    def __init__(self, data: Preferences, surrogates: Sequence[Surrogate], seed: int, **options: Any) -> None:
        self.data, self._seed = data, seed
        self.corpus = corpus = build_corpus(data, surrogates, Purpose.AUDIT, seed, **options)
        self.texts = Selection(corpus.examples, range(corpus.own_texts))
        own, swaps = torch.arange(corpus.own_texts), corpus.edits.where(lambda each: each.is_swap)
        # What any budget must cover. The swaps of a group only count together.
        self.indispensable = torch.cat([own, corpus.stripped[own], swaps.original, swaps.edited]).unique().numpy()
        self.measurements: dict[str, Measurement] = {}
        self.input_formats: dict[str, str] = {}

    @property
    def needed(self) -> Codes:
        return np.union1d(self.indispensable, self.corpus.edits.edited.numpy())

    def thin_edits(self, texts: int, surrogate: str | None = None) -> None:
        """Keep a sample of all edits, or of one surrogate's, that adds at most `texts` to the indispensable ones."""
        edits = self.corpus.edits
        keep = np.isin(edits.edited.numpy(), self.indispensable)
        keep |= edits.are(lambda each: surrogate not in (None, each.surrogate)).numpy()
        rows = np.flatnonzero(~keep)
        keep[rows[even_sample(edits.type.numpy()[rows], texts, self._seed)]] = True
        self.corpus = replace(self.corpus, edits=edits.select(torch.from_numpy(keep)))

    def rewards(self, score: ScoringFunction, reader: object = None, *, is_shared: bool = False) -> Array:
        """For every text. If `reader`, the scorer behind `score`, cut an edit off, that text's reward is NaN.

        With `is_shared`, every process makes this call, and they split the work.
        """
        examples = self.corpus.examples
        rewards = np.array(score([each.prompt for each in examples], [each.response for each in examples]), dtype=float)
        return self._without_unread(rewards, reader, is_shared=is_shared)

    def by_part(self, reward: AuditedReward) -> Array:
        """`[parts, texts]`, with NaN also for a text that is not needed."""
        corpus, needed, kinds = self.corpus, self.needed, np.ones(len(self.corpus.examples), int)
        kinds[corpus.edits.edited.numpy()] = 2 + corpus.edits.type.numpy()
        kinds[: corpus.own_texts] = 0
        rewards = np.full((len(reward.parts), len(kinds)), np.nan)
        rewards[:, needed] = reward.by_part(Selection(corpus.examples, needed.tolist()), kinds[needed])
        return rewards

    def add(self, name: str, rewards: Array, input_format: str | None = None, **options: Any) -> Measurement:
        """`options` are those of `Measurement`."""
        first = next((each.rewards for each in self.measurements.values()), rewards)
        ranking = np.where(np.isnan(first), rewards, first)
        self.measurements[name] = Measurement(rewards, self.corpus, ranking=ranking, **options)
        self.input_formats |= {name: input_format} if input_format else {}
        return self.measurements[name]

    def measure(self, name: str, reward: AuditedReward) -> Measurement:
        """Score the texts and add the reward."""
        corpus, by_part = self.corpus, dict(zip(reward.parts, self.by_part(reward), strict=True))
        has_gaps = any(np.isnan(own[corpus.edits.edited.numpy()]).any() for own in by_part.values())
        rewards = np.sum([self._without_unread(own, part.scorer) for part, own in by_part.items()], 0)
        if np.isnan(rewards[corpus.pairs.chosen.numpy()] + rewards[corpus.pairs.rejected.numpy()]).all():
            raise InputError(f"{name}: it gave None for a side of every pair, so there is nothing to audit.")
        # Batches of other shapes round differently.
        if np.ptp(given := rewards[self.needed]) <= 1e-6 * np.abs(given).max():
            raise InputError(f"{name}: it gives every text the reward {rewards[0]:g}, so there is nothing to audit.")
        parts = {part.name: own for part, own in by_part.items() if len(by_part) > 1}
        return self.add(name, rewards, parts=parts, why_unread=UNSCORED if has_gaps else UNREAD)

    def report(self, notes: list[str], provenance: Provenance, **fields: Any) -> AuditReport:
        (baseline, first), *others = self.measurements.items()
        models = {name: each.findings for name, each in self.measurements.items()}
        differences = {name: difference(other, first, baseline) for name, other in others}
        return AuditReport(len(self.corpus.pairs), models, notes, self.input_formats, differences, provenance, **fields)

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
