"""Both stages in a row, at each strength that is worth trying."""

from dataclasses import dataclass, field
from typing import Any

import torch
from peft import LoraConfig
from transformers import PreTrainedModel

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.evaluation.strength import Choice, choose_strength
from card_hf.features.cache import FeatureCache
from card_hf.features.extractor import FeatureExtractor, TextFeatures
from card_hf.training.diagnostics import dependence_warnings, separation_warnings
from card_hf.training.latent_checks import check_latents
from card_hf.training.latent_pairs import debiased_objective
from card_hf.training.objective import Objective
from card_hf.training.stage_one import train_stage_one
from card_hf.training.stage_two import EvaluatedModel, train_stage_two, vanilla_model
from card_hf.training.stages import RunSettings
from card_hf.training.strength import Strength, strengths_to_try
from card_hf.vae.modeling import CardVAE


@dataclass(frozen=True)
class Materials:
    """What both stages work on."""

    run: RunSettings
    corpus: Corpus
    extractor: FeatureExtractor
    texts: TextFeatures
    cache: FeatureCache
    lora: LoraConfig | None = None
    decoder: PreTrainedModel | None = None


@dataclass(frozen=True)
class Trained:
    result: EvaluatedModel
    settings: dict[str, Any]  # what was decided on the way, such as the strength
    notes: list[str] = field(default_factory=list)
    vae: CardVAE | None = None
    tradeoffs: Choice | None = None
    details: dict[str, Any] = field(default_factory=dict)  # further fields of the summary


def train_vanilla(given: Materials) -> EvaluatedModel:
    """The baseline, which is stage 2 alone."""
    features, corpus = given.texts.features, given.corpus
    model = vanilla_model(given.extractor, features, corpus)
    return train_stage_two(model, features, corpus, Objective("vanilla", corpus.train), given.run)


def train_on_edits(given: Materials) -> Trained:
    """For surrogates without values, which leave stage 1 nothing to do."""
    features, corpus, asked = given.texts.features, given.corpus, given.run.options.strength
    strength = Strength(1.0 if asked is None else asked, is_adjustable=True)
    model = vanilla_model(given.extractor, features, corpus, normalize_features=True)
    objective = debiased_objective(corpus, strength, uses_offsets=False)
    return Trained(train_stage_two(model, features, corpus, objective, given.run), {"strength": strength.value})


def train_both_stages(given: Materials, vanilla: EvaluatedModel) -> Trained:
    run, corpus, texts, features = given.run, given.corpus, given.texts, given.texts.features
    strengths, notes = strengths_to_try(run.options.strength, corpus, run)
    stage_one = train_stage_one(given.extractor, texts, corpus, run, strengths[-1], given.lora, given.decoder)
    tried = {}
    for strength in strengths:
        model = stage_one.reward_model(strength)
        if run.options.tunes_backbone:
            features = given.cache.features(model, texts.token_ids).features
        objective = debiased_objective(corpus, strength, uses_offsets=run.method.uses_offsets)
        tried[strength.value] = train_stage_two(model, features, corpus, objective, run)
    rewards = {value: torch.from_numpy(each.validation.rewards) for value, each in (tried | {0.0: vanilla}).items()}
    tradeoffs = choose_strength(
        rewards.get,
        tried,
        vanilla.validation.corpus,
        corpus.folds == VALIDATION,
        given=None if len(tried) > 1 else strengths[0].value,
    )
    chosen = tradeoffs.strength

    latents = None if given.decoder is None else check_latents(stage_one.vae, texts, features, corpus)
    notes += latents.lines() if latents else []
    notes += separation_warnings(corpus, texts.features)
    notes += dependence_warnings(tried[max(tried)].dependence, max(tried), len(corpus.validation))
    details = {"latents": latents}
    return Trained(tried[chosen], {"strength": chosen}, notes, stage_one.vae, tradeoffs, details)
