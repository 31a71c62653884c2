"""From an existing reward model to one that pays less for the surrogates, and is otherwise the same."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from transformers import PreTrainedModel

from card_hf.auditing.report import AuditReport
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.data.files import DataSource
from card_hf.data.preferences import read_preferences
from card_hf.data.spool import Selection
from card_hf.debiasing.conversion import find_blueprint, to_card_model
from card_hf.debiasing.corpus import VALIDATION, build_debias_corpus
from card_hf.debiasing.fitting import SourceTexts, repair_backbone, repair_head
from card_hf.debiasing.in_place import InPlaceScorer
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.source import load_source
from card_hf.debiasing.summary import DebiasSummary, summarise
from card_hf.debiasing.tuning import tune_backbone
from card_hf.errors import InputError, error_context
from card_hf.features.shared_work import shared_scoring
from card_hf.jobs.destination import Destination
from card_hf.jobs.preview import preview_swaps
from card_hf.jobs.reporting import ONE_GROUP, ValidationAudit, dtype_name
from card_hf.options.debias import NOT_FOR_DEBIAS, DebiasOptions
from card_hf.options.stages import split_options, strength_settings
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.model_scorer import SaveableScorer
from card_hf.scoring.scorer import Scorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.precision import check_tunable
from card_hf.training.pretrained import lora_config
from card_hf.training.runs import join_processes, without_hub_kernels
from card_hf.training.sharding import check_launch_config


@dataclass(frozen=True)
class DebiasResult:
    scorer: SaveableScorer  # a `CardScorer`, unless the architecture was kept
    summary: DebiasSummary
    report: AuditReport | None  # made when the model is saved or pushed

    @property
    def model(self) -> PreTrainedModel:
        return self.scorer.model


def debias(
    model: str | os.PathLike[str] | Scorer,
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    rewrites: DataSource | None = None,
    **settings: Any,
) -> DebiasResult:
    """Change a reward model as little as removes the surrogates, and no further than held-out pairs allow.

    Args:
        model: The id or folder of a reward model or an adapter, or what `load_scorer` made of one, which is copied.
        dataset: Preference rows, or rows with a `response`. Labels serve only to measure what a strength costs.
        surrogate, output_dir, unlabeled, eval_dataset, rewrites: As for `train`.
        settings: Fields of `DebiasOptions`, such as `keep_architecture`, `tune` and `max_accuracy_drop`.
    """
    if refused := [name for name in NOT_FOR_DEBIAS if name in settings]:
        raise InputError(f"debias keeps the model's own backbone and features, so it takes no {refused[0]}.")
    if not as_specs(surrogate) and rewrites is None:
        raise InputError("debias needs a surrogate, such as length, or rewrites.")
    options = DebiasOptions(**settings)
    job = split_options(options, output_dir)
    check_launch_config(tunes_backbone=job.stage_one.tuning is not None)
    device = join_processes(options.use_cpu, options.ddp_timeout)
    destination, surrogates = Destination(job.output), parse_surrogates(as_specs(surrogate))
    limits, tuning = strength_settings(options), job.stage_one.tuning
    with destination.claimed(), without_hub_kernels():
        # Read. Whatever can refuse the input does so here, before the backbone reads the texts.
        data = read_preferences(
            dataset,
            eval_dataset,
            unlabeled,
            job.data,
            needs_labels=False,
            reserved=columns_of(surrogates),
            rewrites=rewrites,
        )
        corpus = build_debias_corpus(
            data, with_rewrites(surrogates, [*data.rewrites, *data.held_out_rewrites]), job.data.seed
        )
        source, files = load_source(model, device, dtype=options.dtype, **options.source_arguments)
        dtype = source.model.base_model.dtype
        if tuning is not None:
            check_tunable(dtype)
        with error_context(f"Cannot debias {source.model.name_or_path or 'the model'}"):
            unknown = check_vocabulary(source.tokenizer, Selection(corpus.examples, range(corpus.own_texts)))
            layer, blueprint = LastLayer(source, job.features.cache_dir), None
            if isinstance(source, ClassifierScorer) and not options.keep_architecture:
                blueprint = find_blueprint(source, layer, corpus.examples)
            lora = lora_config(tuning, source.model.base_model)
        destination.create_repository()
        swapped = preview_swaps(surrogates, corpus.examples, corpus.swaps())

        # Featurise. The source is audited now, as its weights are about to change.
        token_ids = layer.encode(corpus.examples)
        features = layer.features(token_ids)
        texts = SourceTexts(token_ids, features, layer.rewards(features))
        notes = [f"The source reads {source.describe()}.", str(data.layout), *data.notes, *unknown, *swapped]
        notes += [f"Texts that the source scored: {note}." for note in source.notes()]
        audit = None
        if destination.keeps_the_model:
            audit = ValidationAudit(data, surrogates, job.data, None if data.has_labels else layer.score)
            audit.add("source", layer.score, source.describe())

        # Fit, choose the strength, and restore the rewards' scale.
        if tuning is None:
            repair = repair_head(layer, texts, corpus, limits)
        else:
            training = corpus.folds != VALIDATION
            tuned = tune_backbone(source, token_ids, texts.rewards, corpus, training, lora, tuning, job.stage_two)
            repair = repair_backbone(tuned, layer, texts, corpus, limits)
        scorer: SaveableScorer
        if blueprint is not None:
            scorer = CardScorer(to_card_model(blueprint, layer, repair, job.stage_one), source.tokenizer)
        elif isinstance(source, ClassifierScorer):
            scorer = InPlaceScorer(source, files, repair.changed)
        else:
            scorer = cast(CardScorer, source)
            if not options.keep_architecture:
                scorer.model.calibrate(layer.rewards(repair.unedited_features))

        # Evaluate.
        recorded = {**job.recorded, "dtype": dtype_name(dtype), "keep_architecture": options.keep_architecture}
        is_one_group = data.validation_is_one_group and (corpus.folds[repair.held_out] == VALIDATION).all()
        summary = summarise(repair, corpus, limits, recorded, notes, ONE_GROUP if is_one_group else None)
        if audit is not None:
            score = layer.score if tuning is None and blueprint is None else shared_scoring(scorer.score)
            audit.add("card", score, scorer.describe())
        report = None if audit is None else audit.report

        # Save.
        scorer.record(summary.for_config() | {"verdicts": report.verdicts() if report else []})
        destination.publish(scorer, report)
        return DebiasResult(scorer, summary, report)
