"""What `train` and `debias` say about their result: its counts, and its audit beside a baseline."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from card_hf.auditing.comparison import differences
from card_hf.auditing.examination import Examination, Scores
from card_hf.auditing.provenance import Provenance, digest_of
from card_hf.auditing.report import AuditReport
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import BUILT_IN, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.data.messages import Text
from card_hf.data.preferences import Preferences
from card_hf.data.splits import sample_pairs
from card_hf.features.cache import FeatureCache
from card_hf.features.corpus import Corpus
from card_hf.features.tables import in_chunks
from card_hf.options.stages import DataSettings
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.scorer import ScoringFunction

MOST_AUDITED_PAIRS = 300
HELD_OUT = "These are validation pairs, which also helped to choose the model."
ONE_GROUP = (
    "Cannot tell: the held-out pairs are all in one group, such as one prompt, so the figures below say nothing about "
    "others. Give more groups, a larger validation_share or an eval_dataset."
)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def corpus_counts(corpus: Corpus) -> dict[str, int]:
    return {
        "training pairs": len(corpus.train),
        "validation pairs": len(corpus.validation),
        "distinct texts": len(corpus.examples),
    }


class ValidationAudit:
    """The same validation pairs and edits for one model after another. `ranking` orders pairs that have no labels."""

    def __init__(
        self,
        data: Preferences,
        surrogates: Sequence[Surrogate],
        settings: DataSettings,
        ranking: ScoringFunction | None = None,
    ) -> None:
        seed = settings.seed
        pairs = list(sample_pairs(data.validation, MOST_AUDITED_PAIRS, seed))
        if ranking is not None:
            sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
            rewards = ranking([side.prompt for side in sides], [side.response for side in sides])
            pairs = [
                pair if first >= second else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
                for pair, first, second in zip(pairs, rewards[::2], rewards[1::2], strict=True)
            ]
        self.examination = Examination(
            pairs, with_rewrites(surrogates, data.held_out_rewrites) or parse_surrogates(BUILT_IN), seed
        )
        self._scores: dict[str, Scores] = {}
        provenance = Provenance(seed, data.name, digest_of(pairs), data.layout, _flags(settings))
        self.report = AuditReport(
            len(pairs), self.examination.skew(), {}, [HELD_OUT, *data.notes], provenance=provenance
        )

    def add(self, name: str, score: ScoringFunction, input_format: str) -> None:
        """The last one is the result, and the first its baseline."""
        self._scores[name] = self.examination.score(score)
        self.report.models[name] = self.examination.findings(self._scores[name])
        self.report.input_formats[name] = input_format
        self.report = replace(self.report, differences=differences(self.examination, self._scores), subjects=[name])


def _flags(settings: DataSettings) -> dict[str, str]:
    """Those with which another command reads the same pairs."""
    flags = {
        f"{ours}_column": theirs for ours, theirs in settings.columns.items() if ours not in ("response", "rating")
    }
    others = {f"dataset_{name}": value for name, value in asdict(settings.part).items()} | {
        "group_column": settings.group_column
    }
    return flags | {name: value for name, value in others.items() if value is not None}


def cached_scoring(scorer: CardScorer, cache: FeatureCache) -> ScoringFunction:
    """The scorer's rewards through the feature cache, so that models on one backbone read each text once."""

    def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        features = cache.features(scorer.model, scorer.encode(prompts, responses)).features
        scorer.long_text_count = 0
        rewards = in_chunks(lambda chunk: scorer.model(features=chunk).logits, features, scorer.model.device)
        return rewards[:, 0].tolist()

    return score
