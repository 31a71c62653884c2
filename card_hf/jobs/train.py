"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from card_hf.annotators.corpus import build_panel, describing_surrogates
from card_hf.annotators.stage import ENCODER, learn_shared_latents
from card_hf.annotators.summary import summarise_annotators
from card_hf.auditing.report import AuditReport
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, columns_of, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.data.files import DataSource
from card_hf.data.preferences import read_preferences
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.features.cache import FeatureCache
from card_hf.features.corpus import build_corpus
from card_hf.features.extractor import extract_features, guarded, load_extractor
from card_hf.jobs.destination import Destination
from card_hf.jobs.preview import preview_swaps
from card_hf.jobs.reporting import ONE_GROUP, ValidationAudit, cached_scoring, corpus_counts, dtype_name
from card_hf.model.modeling_card import CardRewardModel
from card_hf.options.stages import split_options
from card_hf.options.train import TrainOptions
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.tokens import count_long_texts
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.latent_checks import check_latents
from card_hf.training.precision import check_tunable
from card_hf.training.pretrained import load_decoder, lora_config
from card_hf.training.runs import join_processes, without_hub_kernels
from card_hf.training.sharding import check_launch_config
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import Objective, debiased_objective, train_stage_two, vanilla_model
from card_hf.training.strength import Strength, choose_strength, strengths_to_try
from card_hf.training.summary import TrainingSummary
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class TrainResult:
    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None  # as stage 1 left it, before a lower strength weakened the encoder
    summary: TrainingSummary
    report: AuditReport | None  # both models audited on the validation pairs; made when the model is saved or pushed

    @property
    def model(self) -> CardRewardModel:
        return self.scorer.model


def train(
    dataset: DataSource,
    surrogate: SurrogateSpec | Sequence[SurrogateSpec] = (),
    *,
    output_dir: str | os.PathLike[str] | None = None,
    unlabeled: DataSource | None = None,
    eval_dataset: DataSource | None = None,
    rewrites: DataSource | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a reward model that does not pay for the surrogates, and a vanilla one to compare it with.

    Args:
        dataset: Preference rows in TRL's formats: a Hub id, a folder, a file, a data set or a list of dicts. With
            `annotator_column`, rows with a `response` and a numeric `rating` will do too.
        surrogate: One or several of `length`, `padding`, `markdown`, `sycophancy`, `gender`, `names`, `nationality`,
            `phrase:TEXT`, `padding:TEXT`, `regex:PATTERN`, `column:NAME`, `groups:FILE`, a function of the prompt's and
            the response's text, or a `Surrogate`. With `annotator_column` none is needed, and any that are given are
            only measured.
        output_dir: Where to save the model with its tokenizer, card and report. Nothing is saved without it.
        unlabeled: Rows with a `response` and an optional `prompt`, as more text for stage 1.
        eval_dataset: Validation pairs. By default whole groups are held out of `dataset`.
        rewrites: A bias shown by example, beside or in place of a surrogate: rows with a `prompt`, a `response` and a
            `rewrite`. Each is neutral or no better, as its `kind` or else `rewrite_kind` says.
        settings: Fields of `TrainOptions`, such as `backbone`, `method`, `strength`, `group_column` and `seed`.
    """
    options = TrainOptions(**settings)
    job = split_options(options, output_dir)
    check_launch_config(tunes_backbone=job.stage_one.tuning is not None)
    device = join_processes(options.use_cpu, options.ddp_timeout)
    destination = Destination(job.output)
    surrogates = parse_surrogates(as_specs(surrogate))
    _check_there_is_a_bias(surrogates, options, has_rewrites=rewrites is not None)
    with destination.claimed(), without_hub_kernels():
        # Read. Whatever can refuse the input does so here, before the backbone reads any text.
        data = read_preferences(
            dataset, eval_dataset, unlabeled, job.data, reserved=columns_of(surrogates), rewrites=rewrites
        )
        panel, named = None, surrogates
        if options.annotator_column is None:
            surrogates = with_rewrites(named, data.rewrites)
            corpus = build_corpus(data, surrogates, use_edits=job.stage_one.method.uses_edits, seed=job.data.seed)
        else:
            surrogates = named = describing_surrogates(as_specs(surrogate), data.train)
            data, corpus, panel = build_panel(data, surrogates)
        extractor, tokenizer = load_extractor(job.features, device)
        unknown = check_vocabulary(tokenizer, Selection(corpus.examples, range(corpus.unpadded)))
        lora = lora_config(job.stage_one.tuning, extractor.require_backbone())
        dtype = extractor.require_backbone().dtype
        if job.stage_one.tuning is not None:
            check_tunable(dtype)
        decoder, decoder_tokenizer = load_decoder(job.features, dtype)
        destination.create_repository()
        swapped = preview_swaps(surrogates, corpus.examples, corpus.tied) if corpus.twins is not None else []

        # Featurise.
        cache = FeatureCache(job.features.cache_dir)
        texts = extract_features(
            corpus.examples, extractor, tokenizer, cache, decoder_tokenizer, job.features.decoder_tokens
        )
        features = texts.features

        # The baseline is stage 2 alone.
        baseline = vanilla_model(extractor, features, corpus)
        result = vanilla = train_stage_two(
            baseline, features, corpus, Objective("vanilla", corpus.train), job.stage_two
        )
        recorded: dict[str, Any] = {"surrogates": [surrogate.name for surrogate in surrogates], "strength": 0.0}
        vae, annotators, latents, tried, notes = None, None, None, {}, []

        # Stage 1, then stage 2.
        if panel is not None:
            fields = extractor.config.settings() | ENCODER
            model, sharing = learn_shared_latents(features, panel, fields, job.annotators, extractor.backbone)
            result = train_stage_two(model, features, corpus, Objective("shared", corpus.train), job.stage_two)
            annotators = summarise_annotators(sharing, panel.names, model, features, corpus)
            recorded, notes = {"annotator_column": options.annotator_column}, annotators.lines()
        elif options.method != "vanilla" and not corpus.surrogates:
            # Edits alone leave stage 1 nothing to do.
            recorded["strength"] = 1.0 if options.strength is None else options.strength
            objective = debiased_objective(
                corpus, Strength(recorded["strength"], is_adjustable=True), uses_offsets=False
            )
            model = vanilla_model(extractor, features, corpus, normalize_features=True)
            result = train_stage_two(model, features, corpus, objective, job.stage_two)
        elif options.method != "vanilla":
            strengths, notes = strengths_to_try(
                options.strength, corpus, job.stage_one, has_own_validation=data.has_own_validation
            )
            stage_one = train_stage_one(extractor, texts, corpus, job.stage_one, strengths[-1], lora, decoder)
            candidates = {}
            for strength in strengths:
                model = stage_one.reward_model(strength)
                if job.stage_one.tuning is not None:
                    features = cache.features(model, texts.token_ids).features
                objective = debiased_objective(corpus, strength, uses_offsets=job.stage_two.uses_offsets)
                candidates[strength.value] = train_stage_two(model, features, corpus, objective, job.stage_two)
            tried = {value: candidate.validation for value, candidate in candidates.items()}
            recorded["strength"] = choose_strength(tried, has_edits=corpus.twins is not None)
            result, vae = candidates[recorded["strength"]], stage_one.vae
            if decoder is not None:
                latents = check_latents(vae, texts, features, corpus)
                notes += latents.lines()
            notes += separation_warnings(corpus, texts.features)
            notes += dependence_warnings(tried[max(tried)], max(tried), len(corpus.validation))

        # Evaluate.
        scorer, vanilla_scorer = guarded(result.model, tokenizer), guarded(vanilla.model, tokenizer)
        long_texts = {"texts read in several windows": count_long_texts(texts.token_ids, extractor.config)}
        validation = {options.method: result.validation, "vanilla": vanilla.validation}
        counts, notes = corpus_counts(corpus) | long_texts, [*data.notes, *unknown, *swapped, *notes]
        caveat = ONE_GROUP if data.validation_is_one_group else None
        recorded |= {**job.recorded, "dtype": dtype_name(dtype)}
        summary = TrainingSummary(recorded, counts, validation, tried, notes, annotators, caveat, data.layout, latents)
        report = None
        if destination.keeps_the_model:
            audit = ValidationAudit(data, named, job.data)
            for name, each in {"vanilla": vanilla_scorer, options.method: scorer}.items():
                audit.add(name, cached_scoring(each, cache), each.describe())
            report = audit.report

        # Save.
        scorer.record(summary.for_config() | {"verdicts": report.verdicts() if report else []})
        destination.publish(scorer, report)
        return TrainResult(scorer, vanilla_scorer, vae, summary, report)


def _check_there_is_a_bias(surrogates: Sequence[Surrogate], options: TrainOptions, *, has_rewrites: bool) -> None:
    if has_rewrites and (options.annotator_column is not None or options.method == "paper"):
        raise InputError("Training with annotator_column or the paper's recipe uses no edits, so it takes no rewrites.")
    if options.annotator_column is not None or options.method == "vanilla":
        return
    if not surrogates and not has_rewrites:
        raise InputError(f"The {options.method} method needs a surrogate, such as length, or an annotator_column.")
    if not any(each.is_measurable for each in surrogates) and (options.method == "paper" or options.tune != "head"):
        subject = "Rewrites have" if has_rewrites else "Padding has"
        raise InputError(f"{subject} no value for stage 1 to remove. Add a surrogate such as length, or use debias.")
