"""From an existing reward model to one that pays less for the surrogates, and is otherwise the same."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, cast

import numpy as np
import torch
from peft import LoraConfig
from transformers import PreTrainedModel

from card_hf.auditing.examination import Examination
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, parse_surrogates
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.debias.settings import NOT_FOR_DEBIAS, DebiasOptions
from card_hf.commands.job import Job, started
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.files import DataSource
from card_hf.data.spool import Selection
from card_hf.debiasing.checkpoint import SourceFiles
from card_hf.debiasing.conversion import HeadLayout, converted_rewards, find_head_layout, to_card_model
from card_hf.debiasing.fitting import Repair, SourceTexts, held_out_changes, repair_backbone, repair_head
from card_hf.debiasing.in_place import InPlaceScorer
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.record import held_biases
from card_hf.debiasing.source import load_source
from card_hf.debiasing.tuning import SHAPE_OPTIONS
from card_hf.errors import InputError, error_context
from card_hf.evaluation.intervals import Array
from card_hf.features.shared_work import shared_scoring
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.loading import name_of
from card_hf.scoring.model_scorer import ModelScorer, SaveableScorer
from card_hf.scoring.scorer import Scorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.precision import check_tunable
from card_hf.training.pretrained import lora_config, tuned_parts

# With the data and the constants of the objective, these decide the result.
DECISIVE = (
    "keep_architecture",
    "max_accuracy_drop",
    "min_agreement",
    "validation_share",
    "group_column",
    "rewrite_kind",
)
FOR_TUNING = (
    "seed",
    "learning_rate",
    "per_device_train_batch_size",
    "weight_decay",
    "max_steps",
    "gradient_accumulation_steps",
    *SHAPE_OPTIONS[1:],
)


@dataclass(frozen=True)
class DebiasResult:
    scorer: SaveableScorer  # a `CardScorer`, unless the architecture was kept
    summary: Summary
    report: AuditReport  # the source and the result, audited on held-out pairs

    @property
    def model(self) -> PreTrainedModel:
        return self.scorer.model


@dataclass(frozen=True)
class _Source:
    name: str
    layer: LastLayer
    files: SourceFiles | None
    layout: HeadLayout | None  # if it is to become a CARD model
    lora: LoraConfig | None
    notes: list[str]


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
    """Remove the surrogates from a reward model with the least change, as far as that does no real damage.

    Args:
        model: The id or folder of a reward model or an adapter, or what `load_scorer` made of one, which is copied.
        dataset: Preference rows, or rows with a `response`. Labels judge a strength, and teach a tuned backbone.
        surrogate, output_dir, unlabeled, eval_dataset, rewrites: As for `train`.
        settings: Fields of `DebiasOptions`, such as `keep_architecture`, `tune` and `max_accuracy_drop`.
    """
    if refused := [name for name in NOT_FOR_DEBIAS if name in settings]:
        raise InputError(f"debias keeps the model's own backbone and features, so it takes no {refused[0]}.")
    if not as_specs(surrogate) and rewrites is None:
        raise InputError("debias needs a surrogate, such as length, or rewrites.")
    options, named = DebiasOptions(**settings), parse_surrogates(as_specs(surrogate))
    sources = {"dataset": dataset, "eval_dataset": eval_dataset, "unlabeled": unlabeled, "rewrites": rewrites}
    with started(options, output_dir, **sources) as job:
        # Whatever can refuse the input does so before the backbone reads any text.
        data = job.read(named, needs_labels=False)
        surrogates = with_rewrites(named, [*data.rewrites, *data.held_out_rewrites])
        loaded, files = load_source(model, job.device, dtype=options.dtype, **options.source_arguments)
        held, warnings = held_biases(loaded, surrogates)
        corpus = build_corpus(data, surrogates, Purpose.DEBIAS, options.data_seed, held=held)
        examination = verdict_audit(job, data, corpus, named, can_fold=not options.tunes_backbone)
        source = _inspect(job, name_of(model) or loaded.model.name_or_path or "the model", loaded, files, corpus)
        layer, dtype = source.layer, loaded.model.base_model.dtype

        # The source is examined first, as its weights are about to change.
        texts = SourceTexts.read(layer, corpus)
        notes = [*warnings, *source.notes, *(f"Texts that the source scored: {note}." for note in layer.scorer.notes())]
        before = examination.rewards(layer.score, layer.scorer, is_shared=True)
        examination.add("source", before, layer.scorer.describe())

        if options.tunes_backbone:
            repair = repair_backbone(layer, texts, corpus, source.lora, job.run)
        else:
            repair = repair_head(layer, texts, corpus, options)
        scorer = _result(source, repair, job)
        examination.add("debiased", _rewards(examination, before, source, repair, scorer), scorer.describe())

        summary = conclude(
            job,
            scorer,
            data,
            corpus,
            examination,
            settings=_settings(job, corpus, repair, dtype),
            counts={"pairs held out, at once or in turn": repair.choice.tradeoffs[0.0].pairs},
            notes=[*notes, f"The source reads {layer.scorer.describe()}."],
            source=source.name,
            choice=repair.choice,
        )
        return DebiasResult(scorer, summary, summary.report)


def _inspect(job: Job, name: str, scorer: ModelScorer, files: SourceFiles | None, corpus: Corpus) -> _Source:
    """Find the parts that are to change, or refuse the model."""
    options = job.options
    if options.tunes_backbone:
        check_tunable(scorer.model.base_model.dtype)
        tuned_parts(scorer.model.base_model, options.tune_layers)
    with error_context(f"Cannot debias {name}"):
        notes = check_vocabulary(scorer.tokenizer, Selection(corpus.examples, range(corpus.own_texts)))
        layer, layout = LastLayer(scorer, options.cache_dir), None
        if isinstance(scorer, ClassifierScorer) and not options.keep_architecture:
            layout = find_head_layout(scorer, layer, corpus.examples)
        lora = lora_config(options, scorer.model.base_model)
    job.destination.create_repository()
    return _Source(name, layer, files, layout, lora, notes + preview_swaps(corpus))


def _result(source: _Source, repair: Repair, job: Job) -> SaveableScorer:
    """The changed model as a CARD model, or in its own class."""
    scorer = source.layer.scorer
    if source.layout is not None:
        return CardScorer(to_card_model(source.layout, source.layer, repair, job.run), scorer.tokenizer)
    if isinstance(scorer, ClassifierScorer):
        return InPlaceScorer(scorer, source.files, repair.changed)
    if not job.options.keep_architecture:
        scorer.model.calibrate(source.layer.rewards(repair.unedited_features))
    return cast(CardScorer, scorer)


def _rewards(examination: Examination, before: Array, source: _Source, repair: Repair, scorer: SaveableScorer) -> Array:
    """The result's rewards for the examination's texts. Where only the head changed, their features are at hand."""
    layer, judged = source.layer, examination.corpus
    if judged.train:
        features = layer.features(layer.encode(judged.examples))
        (gains,) = held_out_changes(repair.correction.by_fold, features, judged.folds, [repair.strength])
        return before + gains.numpy()
    if repair.keeps_backbone and source.layout is not None:
        return converted_rewards(cast(CardScorer, scorer), layer, repair, judged.examples)
    score = layer.score if repair.keeps_backbone else shared_scoring(scorer.score)
    after = examination.rewards(score)
    # In its own class the result cuts off the edits that the source did.
    return np.where(np.isnan(before), np.nan, after) if source.layout is None else after


def _settings(job: Job, corpus: Corpus, repair: Repair, dtype: torch.dtype) -> dict[str, Any]:
    """All that decided the result, for the summary and the model card."""
    names = [each.name for each in corpus.biases]
    given = job.recorded(dtype) | {name: getattr(job.options, name) for name in (*DECISIVE, *FOR_TUNING)}
    return {
        "surrogates": [name for name in names if name not in corpus.held],
        "held": [name for name in names if name in corpus.held],
        "strength": repair.strength,
        "ridge": repair.correction.ridge,
        **{name: value for name, value in given.items() if job.options.tunes_backbone or name not in FOR_TUNING},
        "method": "debias",
        "version": version("card-hf"),
    }
