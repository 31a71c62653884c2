"""From an existing reward model to a debiased one on the same backbone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState

from card_hf.auditing.report import AuditReport
from card_hf.biases.specs import SurrogateSpec, as_specs, parse_surrogates
from card_hf.data.files import DataSource
from card_hf.data.preferences import read_preferences
from card_hf.data.spool import Spool, chunks
from card_hf.debiasing.head_input import extractor_of
from card_hf.debiasing.targets import corrected_scores
from card_hf.errors import InputError, error_context
from card_hf.features.corpus import build_corpus
from card_hf.features.extractor import extract_features
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.features.whitening import Whitening
from card_hf.jobs.destination import Destination
from card_hf.jobs.reporting import audit_validation_pairs, cached_scoring, corpus_counts
from card_hf.model.modeling_card import CardRewardModel
from card_hf.options.stages import split_options
from card_hf.options.train import NOT_FOR_DEBIAS, TrainOptions
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.loading import load_scorer
from card_hf.scoring.tokens import count_long_texts
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.metrics import measure
from card_hf.training.runs import join_processes
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import Objective, debiased_objective, train_stage_two
from card_hf.training.strength import choose_strength, strengths_to_try
from card_hf.training.summary import TrainingSummary


@dataclass(frozen=True)
class DebiasResult:
    scorer: CardScorer
    summary: TrainingSummary
    report: AuditReport | None  # made when the model is saved or pushed

    @property
    def model(self) -> CardRewardModel:
        return self.scorer.model


def debias(
    model: str | os.PathLike[str],
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec],
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    **settings: Any,
) -> DebiasResult:
    """Keep a reward model's backbone and the features that its head reads, and replace the head with CARD's.

    Args:
        model: The id or folder of a sequence classifier with one label.
        dataset: Preference rows to learn from, or rows with a `response`, to distil the model's own scores on.
        surrogate, output_dir, unlabeled, eval_dataset, settings: As for `train`, less those about the backbone.
    """
    if refused := [name for name in NOT_FOR_DEBIAS if name in settings]:
        raise InputError(f"debias keeps the model's own backbone and features, so it takes no {refused[0]}.")
    if not as_specs(surrogate):
        raise InputError("debias needs a surrogate, such as length.")
    options = TrainOptions(**settings)
    job, device = split_options(options, output_dir), join_processes(options.use_cpu)
    destination, surrogates = Destination(job.output), parse_surrogates(as_specs(surrogate))

    # Read.
    with PartialState().main_process_first():
        data = read_preferences(dataset, eval_dataset, unlabeled, job.data, needs_labels=False)
        corpus = build_corpus(data, surrogates, use_edits=True, seed=job.data.seed)
        source: Any = load_scorer(model, dtype=options.dtype, device=device)
    with error_context(f"Cannot debias {model}"):
        extractor = extractor_of(source, corpus.examples)
    destination.prepare()

    # Featurise. Without labels the source ranks the pairs.
    texts = extract_features(corpus.examples, extractor, source.tokenizer, job.features.cache_dir)
    sides = (([each.prompt for each in part], [each.response for each in part]) for part in chunks(corpus.examples))
    scores = torch.tensor([reward for prompts, responses in sides for reward in source.score(prompts, responses)])
    if not data.has_labels:
        stays = (scores[corpus.validation.chosen] >= scores[corpus.validation.rejected]).tolist()
        ranked = (
            pair if stay else replace(pair, chosen=pair.rejected, rejected=pair.chosen)
            for pair, stay in zip(data.validation, stays, strict=True)
        )
        data = replace(data, validation=Spool(ranked))
        corpus = replace(corpus, train=corpus.train.ranked_by(scores), validation=corpus.validation.ranked_by(scores))
    whitening = Whitening(texts.features[spaced_sample(corpus.stage_one)])
    whitened = replace(texts, features=in_chunks(whitening, texts.features, torch.device("cpu")))

    # Stage 1. It scales no text to one norm, as the norm holds the size of the score.
    method = replace(job.stage_one.method, config={**job.stage_one.method.config, "normalize_features": False})
    given = 1.0 if options.strength is None and not data.has_labels else options.strength
    strengths, notes = strengths_to_try(given, corpus, job.stage_one, has_own_validation=data.has_own_validation)
    stage_one = train_stage_one(extractor, whitened, corpus, replace(job.stage_one, method=method), strengths[-1])

    # Stage 2.
    candidates = {}
    for strength in strengths:
        if data.has_labels:
            objective = debiased_objective(corpus, strength, uses_offsets=True)
        else:
            targets = corrected_scores(scores, corpus, strength)
            objective = Objective("distilled", corpus.augmented_pairs(), targets=targets)
        untrained = stage_one.reward_model(strength)
        candidates[strength.value] = train_stage_two(untrained, whitened.features, corpus, objective, job.stage_two)
    tried = {value: candidate.validation for value, candidate in candidates.items()}
    chosen = choose_strength(tried, has_edits=corpus.twins is not None)
    result = candidates[chosen]
    whitening.fold_into(result.model.latent_encoder)

    # Evaluate.
    notes += separation_warnings(corpus, whitened.features) if data.has_labels else []
    notes += dependence_warnings(tried[max(tried)], max(tried), len(corpus.validation))
    before = measure(scores, texts.features, corpus.surrogates, corpus.validation)
    summary = TrainingSummary(
        {"surrogates": [surrogate.name for surrogate in surrogates], "strength": chosen, **job.recorded},
        corpus_counts(corpus) | {"texts read in several windows": count_long_texts(texts.token_ids, extractor.config)},
        {"card": result.validation, "source": before},
        tried if data.has_labels else {},
        [*data.notes, *notes],
    )
    scorer, report = CardScorer(result.model, source.tokenizer), None
    if destination.keeps_the_model:
        models = {"source": source.score, "card": cached_scoring(scorer, job.features.cache_dir)}
        report = audit_validation_pairs(models, data, surrogates, job.data.seed)

    # Save.
    scorer.model.config.training_summary = summary.for_config() | {"verdicts": report.verdicts() if report else []}
    destination.publish(scorer, report)
    return DebiasResult(scorer, summary, report)
