"""From preference rows to a saved, debiased reward model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from card_hf.data.files import DataSource
from card_hf.data.surrogates import SurrogateSpec
from card_hf.data.votes import Panel
from card_hf.evaluation.annotators import AnnotatorSummary, summarise_annotators
from card_hf.evaluation.metrics import Metrics
from card_hf.evaluation.summary import TrainingSummary
from card_hf.jobs.destination import Destination
from card_hf.jobs.reading import read_corpus
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.scorer import CardScorer
from card_hf.scoring.tokens import count_long_texts
from card_hf.training.annotator_stage import ENCODER, learn_shared_latents
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.options import TrainOptions
from card_hf.training.pretrained import join_processes, load_pretrained
from card_hf.training.rows import in_chunks
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import Fit, fit_debiased, fit_reward, fit_vanilla
from card_hf.training.strength import CANDIDATE_STRENGTHS, choose_strength, why_strength_cannot_be_chosen
from card_hf.training.workspace import Workspace
from card_hf.vae.modeling import CardVAE

RECORDED_OPTIONS = ("method", "seed", "dtype", "use_peft", "learning_rate", "per_device_train_batch_size")


@dataclass(frozen=True)
class TrainResult:
    scorer: CardScorer
    vanilla: CardScorer  # the baseline, trained on the same features and pairs
    vae: CardVAE | None  # as stage 1 left it, before a lower strength weakened the encoder
    summary: TrainingSummary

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
    **settings: Any,
) -> TrainResult:
    """Train a reward model that does not pay for the surrogates, and a vanilla one to compare it with.

    Args:
        dataset: Preference rows in TRL's formats: a Hub id, a folder, a file, a data set or a list of dicts. With
            `annotator_column`, rows with a `response` and a numeric `rating` will do too.
        surrogate: One or several of `length`, `markdown`, `sycophancy`, `phrase:TEXT`, `regex:PATTERN`, `column:NAME`,
            a function of the prompt's and the response's text, or a `Surrogate`. With `annotator_column` none is
            needed, and any that are given are only measured.
        output_dir: Where to save the model with its tokenizer and card. Nothing is saved without it.
        unlabeled: Rows with a `response` and an optional `prompt`, as more text for stage 1.
        eval_dataset: Validation pairs. By default whole groups are held out of `dataset`.
        settings: Fields of `TrainOptions`, such as `backbone`, `method`, `strength`, `group_column` and `seed`.
    """
    options = TrainOptions(**settings)
    device = join_processes(options)
    destination = Destination(None if output_dir is None else Path(output_dir), options)
    specs = [surrogate] if isinstance(surrogate, str) or not isinstance(surrogate, Sequence) else surrogate
    with PartialState().main_process_first():
        reading = read_corpus(dataset, eval_dataset, unlabeled, specs, options)
        pretrained = load_pretrained(options, device)
    destination.prepare()
    corpus = reading.corpus
    work = Workspace(corpus, pretrained, options, destination.directory)

    vanilla = fit_vanilla(work)
    if reading.panel is not None:
        outcome = _from_annotators(work, reading.panel)
    elif options.method == "vanilla":
        outcome = _Outcome(
            vanilla, {"surrogates": [surrogate.name for surrogate in corpus.surrogates], "strength": 0.0}
        )
    else:
        outcome = _from_surrogates(work, has_own_validation=eval_dataset is not None)

    model = outcome.fit.model
    summary = TrainingSummary(
        settings=outcome.settings | {name: getattr(options, name) for name in RECORDED_OPTIONS},
        counts={
            "training pairs": len(corpus.train),
            "validation pairs": len(corpus.validation),
            "distinct texts": len(corpus.examples),
            "texts read in several windows": count_long_texts(work.token_ids, model.config),
        },
        validation={options.method: outcome.fit.validation, "vanilla": vanilla.validation},
        tried_strengths=outcome.tried,
        notes=reading.notes + outcome.notes,
        annotators=outcome.annotators,
    )
    model.config.training_summary = summary.for_config()
    scorer = CardScorer(model, pretrained.tokenizer)
    destination.publish(scorer)
    return TrainResult(scorer, CardScorer(vanilla.model, pretrained.tokenizer), outcome.vae, summary)


@dataclass(frozen=True)
class _Outcome:
    fit: Fit
    settings: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    vae: CardVAE | None = None
    tried: dict[float, Metrics] = field(default_factory=dict)
    annotators: AnnotatorSummary | None = None


def _from_surrogates(work: Workspace, *, has_own_validation: bool) -> _Outcome:
    corpus = work.corpus
    strengths, notes = _strengths_to_try(work, has_own_validation=has_own_validation)
    stage_one = train_stage_one(work)
    fits = {strength: fit_debiased(work, stage_one.reward_model(strength), strength) for strength in strengths}
    tried = {strength: fit.validation for strength, fit in fits.items()}
    chosen = choose_strength(tried, has_edits=corpus.twins is not None)
    notes += separation_warnings(corpus, work.features)
    notes += dependence_warnings(tried[max(tried)], max(tried), len(corpus.validation))
    settings = {"surrogates": [surrogate.name for surrogate in corpus.surrogates], "strength": chosen}
    return _Outcome(fits[chosen], settings, notes, stage_one.vae, tried)


def _from_annotators(work: Workspace, panel: Panel) -> _Outcome:
    corpus, reader, options = work.corpus, work.pretrained.reader, work.options
    settings = reader.config.settings() | ENCODER
    model, sharing = learn_shared_latents(work.features, panel, settings, options, work.output_dir, reader.backbone)
    texts = corpus.validation.examples()
    z_s = in_chunks(lambda chunk: model.encode(features=chunk).z_s, work.features[texts], model.device)
    summary = summarise_annotators(sharing, panel.names, z_s, corpus.surrogates, texts)
    fit = fit_reward("shared", work, model, work.features, corpus.train)
    return _Outcome(fit, {"annotator_column": options.annotator_column}, summary.lines(), annotators=summary)


def _strengths_to_try(work: Workspace, *, has_own_validation: bool) -> tuple[Sequence[float], list[str]]:
    if work.options.strength is not None:
        return [work.options.strength], []
    if work.has_adjustable_strength:
        reason = why_strength_cannot_be_chosen(work.corpus, has_own_validation=has_own_validation)
    else:
        reason = "each strength would cost another run of stage 1"
    return (CANDIDATE_STRENGTHS, []) if reason is None else ([1.0], [f"Trained at full strength, as {reason}."])
