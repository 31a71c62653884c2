"""The ways to join stage 1 and stage 2: by surrogates, by distilling an old model, and by annotators."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from card_hf.data.votes import Panel
from card_hf.evaluation.annotators import AnnotatorSummary, summarise_annotators
from card_hf.evaluation.metrics import Metrics
from card_hf.training.annotator_stage import ENCODER, learn_shared_latents
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.distillation import corrected_scores
from card_hf.training.rows import in_chunks
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import Fit, fit_debiased, fit_reward
from card_hf.training.strength import CANDIDATE_STRENGTHS, choose_strength, why_strength_cannot_be_chosen
from card_hf.training.workspace import Workspace
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class Outcome:
    fit: Fit
    settings: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    vae: CardVAE | None = None
    tried: dict[float, Metrics] = field(default_factory=dict)
    annotators: AnnotatorSummary | None = None


def fit_from_surrogates(work: Workspace, *, has_own_validation: bool) -> Outcome:
    corpus = work.corpus
    strengths, notes = _strengths_to_try(work, has_own_validation=has_own_validation)
    stage_one = train_stage_one(work)
    fits = {strength: fit_debiased(work, stage_one.reward_model(strength), strength) for strength in strengths}
    tried = {strength: fit.validation for strength, fit in fits.items()}
    chosen = choose_strength(tried, has_edits=corpus.twins is not None)
    notes += separation_warnings(corpus, work.features)
    notes += dependence_warnings(tried[max(tried)], max(tried), len(corpus.validation))
    settings = {"surrogates": [surrogate.name for surrogate in corpus.surrogates], "strength": chosen}
    return Outcome(fits[chosen], settings, notes, stage_one.vae, tried)


def fit_by_distilling(work: Workspace, scores: Tensor) -> Outcome:
    """Regress on `scores`, an old model's for every example. Without labels no strength can be chosen."""
    corpus, strength = work.corpus, 1.0 if work.options.strength is None else work.options.strength
    stage_one = train_stage_one(work)
    pairs = corpus.train if corpus.twins is None else corpus.train.with_twins(corpus.twins)
    targets = corrected_scores(scores, corpus, strength)
    fit = fit_reward("distilled", work, stage_one.reward_model(strength), work.features, pairs, targets=targets)
    settings = {"surrogates": [surrogate.name for surrogate in corpus.surrogates], "strength": strength}
    return Outcome(fit, settings, dependence_warnings(fit.validation, strength, len(corpus.validation)), stage_one.vae)


def fit_from_annotators(work: Workspace, panel: Panel) -> Outcome:
    corpus, reader, options = work.corpus, work.pretrained.reader, work.options
    settings = reader.config.settings() | ENCODER
    model, sharing = learn_shared_latents(work.features, panel, settings, options, work.output_dir, reader.backbone)
    texts = corpus.validation.examples()
    z_s = in_chunks(lambda chunk: model.encode(features=chunk).z_s, work.features[texts], model.device)
    summary = summarise_annotators(sharing, panel.names, z_s, corpus.surrogates, texts)
    fit = fit_reward("shared", work, model, work.features, corpus.train)
    return Outcome(fit, {"annotator_column": options.annotator_column}, summary.lines(), annotators=summary)


def _strengths_to_try(work: Workspace, *, has_own_validation: bool) -> tuple[Sequence[float], list[str]]:
    if work.options.strength is not None:
        return [work.options.strength], []
    if work.has_adjustable_strength:
        reason = why_strength_cannot_be_chosen(work.corpus, has_own_validation=has_own_validation)
    else:
        reason = "each strength would cost another run of stage 1"
    return (CANDIDATE_STRENGTHS, []) if reason is None else ([1.0], [f"Trained at full strength, as {reason}."])
