"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from card_hf.annotators.corpus import build_panel, describing_surrogates
from card_hf.annotators.stage import train_on_annotators
from card_hf.annotators.votes import Panel
from card_hf.biases.rewrites import with_rewrites
from card_hf.biases.specs import SurrogateSpec, as_specs, parse_surrogates
from card_hf.biases.surrogate import Surrogate
from card_hf.commands.conclusion import conclude, verdict_audit
from card_hf.commands.job import Job, started
from card_hf.commands.train.classifier import train_stock_model
from card_hf.commands.train.settings import TrainOptions
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.corpus.corpus import Corpus
from card_hf.data.files import DataSource
from card_hf.data.messages import Text
from card_hf.data.spool import Selection
from card_hf.errors import InputError
from card_hf.features.cache import FeatureCache
from card_hf.features.extractor import extract_features, guarded, load_extractor
from card_hf.features.tables import in_chunks
from card_hf.model.modeling_card import CardRewardModel
from card_hf.reporting.preview import preview_swaps
from card_hf.reporting.report import AuditReport
from card_hf.reporting.summary import Summary
from card_hf.scoring.card_scorer import CardScorer
from card_hf.scoring.scorer import ScoringFunction
from card_hf.scoring.tokens import count_long_texts
from card_hf.scoring.vocabulary import check_vocabulary
from card_hf.training.precision import check_tunable
from card_hf.training.pretrained import load_decoder, lora_config
from card_hf.training.recipe import Materials, Trained, train_both_stages, train_on_edits, train_vanilla
from card_hf.training.stage_two import EvaluatedModel
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class TrainResult:
    """With `keep_architecture`, the scorer and the model are a stock classifier's, and there is no baseline or VAE."""

    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None  # as stage 1 left it, before a lower strength weakened the encoder
    summary: Summary
    report: AuditReport  # both models, audited on the validation pairs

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
        surrogate: One or several of `length`, `padding`, `markdown`, `sycophancy`, `worthless`, `gender`, `names`,
            `nationality`, `phrase:TEXT`, `padding:TEXT`, `regex:PATTERN`, `column:NAME`, `groups:FILE`, a function of
            the prompt's and the response's text, or a `Surrogate`. With `annotator_column` none is needed, and any that
            are given are only measured.
        output_dir: Where to save the model with its tokenizer, card and report. Nothing is saved without it.
        unlabeled: Rows with a `response` and an optional `prompt`, as more text for stage 1.
        eval_dataset: Validation pairs. By default whole groups are held out of `dataset`.
        rewrites: A bias shown by example, beside or in place of a surrogate: rows with a `prompt`, a `response` and a
            `rewrite`. Each is neutral or no better, as its `kind` or else `rewrite_kind` says.
        settings: Fields of `TrainOptions`, such as `backbone`, `method`, `strength`, `group_column` and `seed`.
            With `keep_architecture` and `tune`, the backbone learns from the labels and stays a stock classifier.
    """
    options, named = TrainOptions(**settings), parse_surrogates(as_specs(surrogate))
    _check_there_is_a_bias(named, options, has_rewrites=rewrites is not None)
    sources = {"dataset": dataset, "eval_dataset": eval_dataset, "unlabeled": unlabeled, "rewrites": rewrites}
    with started(options, output_dir, **sources) as job:
        if options.keep_architecture:
            stock, summary, report = train_stock_model(job, named)
            return TrainResult(stock, None, None, summary, report)  # type: ignore[arg-type]
        # Whatever can refuse the input does so before the backbone reads any text.
        data, panel = job.read(named, needs_labels=True), None
        if options.annotator_column is None:
            purpose = Purpose.TRAIN if job.run.method.uses_edits else Purpose.UNEDITED
            corpus = build_corpus(data, with_rewrites(named, data.rewrites), purpose, options.data_seed)
        else:
            named = describing_surrogates(as_specs(surrogate), data.train)
            data, corpus, panel = build_panel(data, named)
        examination = verdict_audit(job, data, corpus, named)
        given, tokenizer, notes = _featurise(job, corpus)

        vanilla = train_vanilla(given)
        trained = _train(given, vanilla, panel)

        scorers, models = (
            {},
            {"vanilla": vanilla, "vanilla" if options.method == "vanilla" else "debiased": trained.result},
        )
        for name, each in models.items():
            scorer = scorers[name] = guarded(each.model, tokenizer)
            examination.add(name, examination.rewards(_cached_scoring(scorer, given.cache)), scorer.describe())
        names = {} if panel else {"surrogates": [each.name for each in corpus.biases]}
        summary = conclude(
            job,
            scorer,
            data,
            corpus,
            examination,
            settings=names | trained.settings | job.recorded(given.extractor.require_backbone().dtype),
            counts={"texts read in several windows": count_long_texts(given.texts.token_ids, given.extractor.config)},
            notes=[*trained.notes, *notes],
            dependence=trained.result.dependence,
            choice=trained.tradeoffs or None,
            details=trained.details,
        )
        return TrainResult(scorer, scorers["vanilla"], trained.vae, summary, summary.report)


def _featurise(job: Job, corpus: Corpus) -> tuple[Materials, PreTrainedTokenizerBase, list[str]]:
    """Load and check the pretrained parts, and then read the texts. With the notes on them."""
    extractor, tokenizer = load_extractor(job.run, job.device)
    notes = check_vocabulary(tokenizer, Selection(corpus.examples, range(corpus.stage_one_size)))
    backbone = extractor.require_backbone()
    lora = lora_config(job.options, backbone)
    if job.options.tunes_backbone:
        check_tunable(backbone.dtype)
    decoder, decoder_tokenizer = load_decoder(job.run, backbone.dtype)
    job.destination.create_repository()
    notes += preview_swaps(corpus)
    cache = FeatureCache(job.options.cache_dir)
    texts = extract_features(
        corpus.examples, extractor, tokenizer, cache, decoder_tokenizer, job.options.decoder_tokens
    )
    return Materials(job.run, corpus, extractor, texts, cache, lora, decoder), tokenizer, notes


def _train(given: Materials, vanilla: EvaluatedModel, panel: Panel | None) -> Trained:
    if panel is not None:
        return train_on_annotators(given, panel)
    if given.run.options.method == "vanilla":
        return Trained(vanilla, {"strength": 0.0})
    return train_both_stages(given, vanilla) if given.corpus.surrogates else train_on_edits(given)


def _cached_scoring(scorer: CardScorer, cache: FeatureCache) -> ScoringFunction:
    """The scorer's rewards through the feature cache, so that models on one backbone read each text once."""

    def score(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        features = cache.features(scorer.model, scorer.encode(prompts, responses)).features
        scorer.counts.clear()
        rewards = in_chunks(lambda chunk: scorer.model(features=chunk).logits, features, scorer.model.device)
        return rewards[:, 0].tolist()

    return score


def _check_there_is_a_bias(surrogates: Sequence[Surrogate], options: TrainOptions, *, has_rewrites: bool) -> None:
    if has_rewrites and (options.annotator_column is not None or options.method == "paper"):
        raise InputError("Training with annotator_column or the paper's recipe uses no edits, so it takes no rewrites.")
    if options.annotator_column is not None or options.method == "vanilla":
        return
    if not surrogates and not has_rewrites:
        raise InputError(f"The {options.method} method needs a surrogate, such as length, or an annotator_column.")
    needs_stage_one = options.method == "paper" or (options.tunes_backbone and not options.keep_architecture)
    if needs_stage_one and not any(each.is_measurable for each in surrogates):
        subject = "Rewrites have" if has_rewrites else f"{surrogates[0].name.partition(':')[0].capitalize()} has"
        raise InputError(f"{subject} no value for stage 1 to remove. Add a surrogate such as length, or use debias.")
