"""The end of `train` and `debias`: the summary, the audit before and after, and the saved model."""

from collections.abc import Sequence
from dataclasses import dataclass

from card_hf.auditing.examination import Examination, ScoringFunction
from card_hf.auditing.report import AuditReport
from card_hf.data.examples import Text, join
from card_hf.data.surrogates import BUILT_IN, parse_surrogates
from card_hf.evaluation.metrics import Metrics
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.audit import sample_pairs
from card_hf.jobs.destination import Destination
from card_hf.jobs.fitting import Outcome
from card_hf.jobs.reading import Reading
from card_hf.scoring.scorer import CardScorer
from card_hf.scoring.tokens import count_long_texts, tokenize
from card_hf.training.feature_cache import cached_features
from card_hf.training.rows import in_chunks
from card_hf.training.workspace import Workspace

RECORDED_OPTIONS = ("method", "seed", "data_seed", "dtype", "use_peft", "learning_rate", "per_device_train_batch_size")
MOST_AUDITED_PAIRS = 300


@dataclass(frozen=True)
class Baseline:
    """What the new model is compared with."""

    name: str
    validation: Metrics
    score: ScoringFunction


def finish(
    work: Workspace, reading: Reading, outcome: Outcome, destination: Destination, baseline: Baseline
) -> tuple[CardScorer, TrainingSummary, AuditReport | None]:
    corpus, options, model = work.corpus, work.options, outcome.fit.model
    summary = TrainingSummary(
        settings=outcome.settings | {name: getattr(options, name) for name in RECORDED_OPTIONS},
        counts={
            "training pairs": len(corpus.train),
            "validation pairs": len(corpus.validation),
            "distinct texts": len(corpus.examples),
            "texts read in several windows": count_long_texts(work.token_ids, model.config),
        },
        validation={options.method: outcome.fit.validation, baseline.name: baseline.validation},
        tried_strengths=outcome.tried,
        notes=reading.notes + outcome.notes,
        annotators=outcome.annotators,
    )
    scorer, report = CardScorer(model, work.pretrained.tokenizer), None
    if destination.directory is not None or options.push_to_hub:
        pairs = sample_pairs(reading.validation, MOST_AUDITED_PAIRS, options.data_seed)
        examination = Examination(pairs, reading.surrogates or parse_surrogates(BUILT_IN), options.data_seed)
        models = {baseline.name: baseline.score, options.method: cached_scoring(scorer, options.cache_dir)}
        findings = {name: examination.examine(score) for name, score in models.items()}
        notes = ["These are validation pairs, which also chose when to stop and any strength.", *reading.notes]
        report = AuditReport(len(pairs), examination.skew(), findings, notes)
    model.config.training_summary = summary.for_config() | {"verdicts": report.verdicts() if report else []}
    destination.publish(scorer, report)
    return scorer, summary, report


def cached_scoring(scorer: CardScorer, cache_dir: str | None) -> ScoringFunction:
    """The scorer's rewards through the feature cache, so that models on one backbone read each text once."""

    def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        texts = [join(prompt, response, scorer.tokenizer) for prompt, response in zip(prompts, responses, strict=True)]
        features = cached_features(scorer.model, tokenize(scorer.tokenizer, texts), cache_dir).features
        return in_chunks(lambda chunk: scorer.model(features=chunk).logits, features, scorer.model.device)[
            :, 0
        ].tolist()

    return score
