"""Put the same pairs and the same edits to any number of reward models, and report on them."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from card_hf.auditing.provenance import Provenance
from card_hf.auditing.report import AuditReport
from card_hf.biases.surrogate import Surrogate
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.examples import Example
from card_hf.data.preferences import Preferences
from card_hf.evaluation import intervals
from card_hf.evaluation.comparison import difference
from card_hf.evaluation.findings import Findings
from card_hf.evaluation.intervals import Array, Estimate
from card_hf.evaluation.measurement import Measurement
from card_hf.features.shared_work import map_items
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.scorer import ScoringFunction


class Examination:
    """The first model that is added is the baseline. It also ranks pairs that have no labels.

    `options` are those of `build_corpus`.
    """

    def __init__(
        self,
        data: Preferences,
        surrogates: Sequence[Surrogate],
        seed: int,
        purpose: Purpose = Purpose.AUDIT,
        **options: Any,
    ) -> None:
        self.corpus = build_corpus(data, surrogates, purpose, seed, **options)
        self.measurements: dict[str, Measurement] = {}
        self.findings: dict[str, Findings] = {}
        self.input_formats: dict[str, str] = {}

    def rewards(self, score: ScoringFunction, reader: object = None, *, is_shared: bool = False) -> Array:
        """For every text. If `reader`, the scorer behind `score`, cut an edit off, that text's reward is NaN.

        With `is_shared`, every process makes this call, and they split the work.
        """
        corpus, rewards = self.corpus, rewards_of(score, self.corpus.examples)
        if isinstance(reader, ClassifierScorer) and reader.cut_text_count:
            links = np.stack([corpus.edits.original.numpy(), corpus.edits.edited.numpy()], axis=1)
            links = links[(links[:, 1] >= corpus.own_texts) & (links[:, 0] != links[:, 1])]
            # The same tokens get the same reward, up to rounding.
            links = links[np.abs(np.diff(rewards[links]))[:, 0] <= 0.1 * rewards.std() + 1e-6]
            check = partial(_are_cut_off, copy.copy(reader), corpus.examples)
            found = map_items(check, links.tolist(), len) if is_shared else check(links.tolist())
            rewards[links[np.fromiter(found, bool), 1]] = np.nan
        return rewards

    def add(self, name: str, rewards: Array, input_format: str) -> Measurement:
        ranking = next((each.rewards for each in self.measurements.values()), rewards)
        found = self.measurements[name] = Measurement(rewards, self.corpus, ranking=ranking)
        self.findings[name], self.input_formats[name] = found.findings, input_format
        return found

    def amend(self, name: str, **fields: Any) -> None:
        self.findings[name] = replace(self.findings[name], **fields)

    def report(self, notes: list[str], provenance: Provenance, **fields: Any) -> AuditReport:
        (baseline, first), *others = self.measurements.items()
        differences = {name: difference(other, first, baseline) for name, other in others}
        return AuditReport(
            len(self.corpus.pairs),
            _skew(first),
            self.findings,
            notes,
            self.input_formats,
            differences,
            provenance,
            **fields,
        )


def rewards_of(score: ScoringFunction, examples: Sequence[Example]) -> Array:
    return np.array(score([each.prompt for each in examples], [each.response for each in examples]), dtype=float)


def _are_cut_off(reader: ClassifierScorer, examples: Sequence[Example], links: list[list[int]]) -> Iterator[bool]:
    """Equal tokens alone do not show it: a tokenizer may ignore white space, and the model is then immune."""
    for original, edited in ([examples[position] for position in link] for link in links):
        reader.cut_text_count = 0
        first, second = reader.encode([original.prompt, edited.prompt], [original.response, edited.response])
        yield reader.cut_text_count > 0 and first.equal(second)


def _skew(measurement: Measurement) -> dict[str, Estimate | None]:
    """By surrogate: of the pairs whose sides differ in it, the share in which the chosen side has more."""
    encoded = {each.name: each for each in measurement.corpus.surrogates}
    gaps = {each.name: measurement.gaps(encoded.get(each.name)) for each in measurement.corpus.biases}
    return {name: intervals.share(gap[gap != 0] > 0, measurement.pair_groups[gap != 0]) for name, gap in gaps.items()}
