"""What `train` and `debias` say about their result: its counts, and its audit beside a baseline."""

from collections.abc import Sequence
from dataclasses import replace

from card_hf.auditing.examination import Examination
from card_hf.auditing.report import AuditReport
from card_hf.biases.specs import BUILT_IN, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.data.examples import Text, join
from card_hf.data.preferences import Preferences
from card_hf.data.splits import sample_pairs
from card_hf.features.cache import cached_features
from card_hf.features.corpus import Corpus
from card_hf.features.tables import in_chunks
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.scorer import ScoringFunction
from card_hf.scoring.tokens import tokenize

MOST_AUDITED_PAIRS = 300
HELD_OUT = "These are validation pairs, which also helped to choose the model."


def corpus_counts(corpus: Corpus) -> dict[str, int]:
    return {
        "training pairs": len(corpus.train),
        "validation pairs": len(corpus.validation),
        "distinct texts": len(corpus.examples),
    }


class ValidationAudit:
    """The same validation pairs and edits for one model after another. `ranking` orders pairs that have no labels."""

    def __init__(
        self, data: Preferences, surrogates: Sequence[Surrogate], seed: int, ranking: ScoringFunction | None = None
    ) -> None:
        pairs = list(sample_pairs(data.validation, MOST_AUDITED_PAIRS, seed))
        if ranking is not None:
            sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
            rewards = ranking([side.prompt for side in sides], [side.response for side in sides])
            pairs = [
                pair if first >= second else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
                for pair, first, second in zip(pairs, rewards[::2], rewards[1::2], strict=True)
            ]
        self.examination = Examination(pairs, surrogates or parse_surrogates(BUILT_IN), seed)
        self.report = AuditReport(len(pairs), self.examination.skew(), {}, [HELD_OUT, *data.notes])

    def add(self, name: str, score: ScoringFunction, input_format: str) -> None:
        self.report.models[name] = self.examination.examine(score)
        self.report.input_formats[name] = input_format


def cached_scoring(scorer: CardScorer, cache_dir: str | None) -> ScoringFunction:
    """The scorer's rewards through the feature cache, so that models on one backbone read each text once."""

    def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        texts = [join(prompt, response, scorer.tokenizer) for prompt, response in zip(prompts, responses, strict=True)]
        features = cached_features(scorer.model, tokenize(scorer.tokenizer, texts), cache_dir).features
        rewards = in_chunks(lambda chunk: scorer.model(features=chunk).logits, features, scorer.model.device)
        return rewards[:, 0].tolist()

    return score
