"""From an existing reward model to one that pays less for the surrogates, and is otherwise the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate import PartialState
from transformers import PreTrainedModel

from card_hf.auditing.examination import Examination
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, parse_request
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.debias.settings import DebiasOptions
from card_hf.commands.debias.weightless import correct, has_weights
from card_hf.commands.job import Job, started
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.files import DataSource
from card_hf.data.spool import Selection
from card_hf.debiasing.conversion import HeadLayout, converted_rewards, find_head_layout, to_card_model
from card_hf.debiasing.fitting import Repair, repair
from card_hf.debiasing.in_place import keep_architecture, load_source
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.planning import planned
from card_hf.errors import error_context
from card_hf.evaluation.intervals import Array
from card_hf.features.shared_work import shared_scoring
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.loading import ModelSource, name_of
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.methods import METHODS
from card_hf.training.tunable import tuned_modules

# The last layer needs no more than this, or a quarter of its width, however large the data is.
FEWEST_EDITS_OF_A_TYPE = 400


@dataclass(frozen=True)
class DebiasResult:
    scorer: Any  # a `CardScorer`, unless the architecture was kept or the reward has no weights
    summary: Summary

    @property
    def model(self) -> PreTrainedModel:
        return self.scorer.model

    @property
    def report(self) -> AuditReport:
        """The source and the result, audited on held-out pairs."""
        return self.summary.report


def debias(
    model: ModelSource | Sequence[ModelSource],
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    **settings: Any,
) -> DebiasResult:
    """Remove the surrogates from a reward model with the least change, as far as that does no real damage.

    Args:
        model: The id or folder of a reward model or an adapter, or what `load_scorer` made of one, which is copied.
            A function, a URL, or several rewards with `reward_weights` get a correction in place of new weights.
        dataset: Preference rows, or rows with a `response`. Labels judge a strength, and teach a tuned backbone.
        surrogate: As for `train`.
        settings: Fields of `DebiasOptions`, such as `output_dir`, `keep_architecture` and `tune`. `unlabeled`,
            `eval_dataset` and `rewrites` are as for `train`.
    """
    return _debias(DebiasOptions(model=model, dataset=dataset, surrogate=list(as_specs(surrogate)), **settings))


def run(options: DebiasOptions) -> int:
    summary = _debias(options).summary
    PartialState().print(summary)
    return 0


def _debias(options: DebiasOptions) -> DebiasResult:
    if not has_weights(options):
        return DebiasResult(*correct(options))
    with started(options) as job:
        # Whatever can refuse the input does so before the backbone reads any text.
        data, named = job.read(needs_labels=False), parse_request(options.specs)[0]
        source = load_source(options.model, job.device, dtype=options.dtype, **options.source_arguments)
        name, dtype = name_of(options.model) or source.model.name_or_path or "the model", source.model.base_model.dtype
        rewrites, unedited = [*data.rewrites, *data.held_out_rewrites], [each for each in named if not each.has_edits]
        corpus = build_corpus(data, unedited, Purpose.DEBIAS, options.data_seed)
        with error_context(f"Cannot debias {name}"):
            notes = check_vocabulary(source.tokenizer, Selection(corpus.examples, range(corpus.own_texts)))
            layer, layout = _parts_to_change(job, source, corpus)

        plan, lost = planned(options.specs, data, layer, options.data_seed, learns=options.tunes_backbone)
        most = None if options.tunes_backbone else max(FEWEST_EDITS_OF_A_TYPE, layer.module.weight.shape[1] // 4)
        drawing: dict[str, Any] = {"held": plan.held, "most_edited": most}
        corpus = build_corpus(data, with_rewrites(plan.removed, rewrites), Purpose.DEBIAS, options.data_seed, **drawing)
        examination = verdict_audit(job, data, plan, corpus, can_fold=not options.tunes_backbone)
        job.destination.create_repository()
        notes = [*lost, *notes, *preview_swaps(corpus)]

        # The source is examined first, as its weights are about to change.
        token_ids = layer.encode(corpus.examples)
        notes += [f"Texts that the source scored: {each}." for each in source.notes()]
        before = examination.rewards(layer.score, source, is_shared=True)
        examination.add("source", before, source.describe())

        limits = {key: getattr(options, key) for key in ("max_accuracy_drop", "min_agreement")}
        sizes = options.bias_free_size or METHODS["card"].config["bias_free_size"], options.spurious_size
        fitting: dict[str, Any] = {"components": max(sizes) if layout else 0}
        fitting["weighed"] = corpus.weighed(with_length=plan.weighs_length) if data.trusted else {}
        fitting["gone"] = [each.name for each in corpus.removed_correlations]
        found = repair(layer, token_ids, corpus, data.trusted, job.runs, limits, **fitting)
        scorer = CardScorer(to_card_model(layout, layer, found, *sizes), source.tokenizer) if layout else source
        if layout is None and options.keep_architecture:
            notes += keep_architecture(source, found.changed)
        elif layout is None:
            source.model.calibrate(layer.rewards(found.unedited_features))
        examination.add("debiased", _rewards(examination, before, layer, found, scorer), scorer.describe())

        settled = found.settled
        summary = conclude(
            job,
            scorer,
            data,
            corpus,
            examination,
            plan,
            rewards=[each.numpy() for each in found.rewards],
            settings={"method": "debias", **job.recorded(dtype), **settled.settings},
            notes=[*job.runs.notes, *notes, f"The source reads {source.describe()}."],
            source=name,
            choice=settled.choice or settled.costly_choice,
            costly_choice=settled.costly_choice,
            ruling=settled.ruling,
        )
        return DebiasResult(scorer, summary)


def _parts_to_change(job: Job, source: ModelScorer, corpus: Corpus) -> tuple[LastLayer, HeadLayout | None]:
    """With how a CARD model arrives at the last layer's input, if the source is to become one."""
    if job.options.tunes_backbone:
        tuned_modules(source.model, job.options)
    layer = LastLayer(source, job.options.cache_dir)
    is_converted = not (job.options.keep_architecture or isinstance(source, CardScorer))
    return layer, find_head_layout(source, layer, corpus.examples) if is_converted else None


def _rewards(examination: Examination, before: Array, layer: LastLayer, found: Repair, scorer: ModelScorer) -> Array:
    """The result's rewards for the examination's texts. Where only the head changed, their features are at hand."""
    judged, is_converted = examination.corpus, scorer is not layer.scorer
    if judged.train:
        features = layer.features(layer.encode(judged.examples))
        return before + found.settled.held_out_gains(features, judged.folds).numpy()
    if found.keeps_backbone and isinstance(scorer, CardScorer) and is_converted:
        return converted_rewards(scorer, layer, found, judged.examples)
    after = examination.rewards(layer.score if found.keeps_backbone else shared_scoring(scorer.score))
    # In its own class the result cuts off the edits that the source did.
    return after if is_converted else np.where(np.isnan(before), np.nan, after)
