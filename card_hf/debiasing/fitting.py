"""Change a source's weights, by its last layer or its backbone too, at the strength that held-out texts allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from peft import LoraConfig
from torch import Tensor

from card_hf.commands.debias.settings import DebiasOptions
from card_hf.corpus.corpus import NEVER_HELD_OUT, VALIDATION, Corpus
from card_hf.debiasing.calibration import match_scale, with_added
from card_hf.debiasing.correction import Correction, fit_correction
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.standardised import Change
from card_hf.debiasing.tuning import tune_backbone
from card_hf.errors import SMALLER_WEIGHTS, needing_memory
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.strength import Choice, choose_strength
from card_hf.features.shared_work import map_texts, once
from card_hf.features.tables import spaced_sample
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.training.methods import METHODS
from card_hf.training.stages import RunSettings

HEAD_STRENGTHS = tuple(step / 20 for step in range(21))
# Each costs a pass over the texts, so the first that does no damage is taken.
BACKBONE_STRENGTHS = (1.0, 0.75, 0.5, 0.25)
# From this many validation pairs on, further folds would add little.
ENOUGH_PAIRS = 3000


@dataclass(frozen=True)
class SourceTexts:
    """What the source makes of each example of a corpus."""

    token_ids: Sequence[Tensor]
    features: Tensor  # [examples, width], its last layer's input
    rewards: Tensor  # [examples]

    @classmethod
    def read(cls, layer: LastLayer, corpus: Corpus) -> "SourceTexts":
        token_ids = layer.encode(corpus.examples)
        features = layer.features(token_ids)
        return cls(token_ids, features, layer.rewards(features))


@dataclass(frozen=True)
class Repair:
    strength: float
    choice: Choice
    changed: Sequence[Tensor]  # the model's own weights
    unedited_features: Tensor  # [texts, width]: what the last layer now reads, for a sample of the data
    correction: Correction
    keeps_backbone: bool = False  # so that the source's cached features still hold


def held_out_folds(corpus: Corpus) -> list[int]:
    """A further fold costs little, so each fold of the training pairs is held out in its turn too."""
    is_enough = corpus.validation_groups >= FEWEST_GROUPS and len(corpus.validation) >= ENOUGH_PAIRS
    if corpus.has_own_validation or is_enough:
        return [VALIDATION]
    return [fold for fold in corpus.folds.unique().tolist() if fold != NEVER_HELD_OUT]


def held_out_changes(
    by_fold: Mapping[int, Change], features: Tensor, folds: Tensor, strengths: Sequence[float]
) -> Tensor:
    """What each text's reward gains from the change that was fitted without its fold, `[strengths, texts]`."""
    gains = torch.zeros(len(strengths), len(features), dtype=torch.float64)
    for fold, change in by_fold.items():
        gains += torch.outer(
            gains.new_tensor(list(map(change.share, strengths))), change.of(features) * (folds == fold)
        )
    return gains


def repair_head(layer: LastLayer, texts: SourceTexts, corpus: Corpus, options: DebiasOptions) -> Repair:
    features, source, folds = texts.features, texts.rewards, held_out_folds(corpus)
    correction = _fit(layer, features, source, source, corpus, options, folds)

    def rewards_at(strength: float) -> Tensor:
        return source + held_out_changes(correction.by_fold, features, corpus.folds, [strength])[0]

    choice = _choose(rewards_at, HEAD_STRENGTHS, corpus, torch.isin(corpus.folds, torch.tensor(folds)), options)
    strength = choice.strength
    return Repair(
        strength,
        choice,
        *_load(layer, correction, strength, features, texts, corpus),
        correction,
        keeps_backbone=True,
    )


def repair_backbone(
    layer: LastLayer, texts: SourceTexts, corpus: Corpus, lora: LoraConfig | None, run: RunSettings
) -> Repair:
    """The backbone learns first. The last layer is then corrected on what it reads from the tuned backbone."""
    options, scorer, source = cast(DebiasOptions, run.options), layer.scorer, texts.rewards
    if options.strength == 0 or not (corpus.edits.surrogates or corpus.surrogates):
        return repair_head(layer, texts, corpus, options)
    backbone, held_out = tune_backbone(scorer, texts.token_ids, source, corpus, lora, run), corpus.folds == VALIDATION
    last = {}

    def rewards_at(tried: float) -> Tensor:
        if not tried:
            return source
        backbone.set_strength(tried)
        features = map_texts(layer.inputs, texts.token_ids, scorer.device, scorer.model.base_model)
        correction = _fit(layer, features, rewards := layer.rewards(features), source, corpus, options)
        last.update(features=features, correction=correction)
        return rewards + correction.change.share(tried) * correction.change.of(features)

    choice = _choose(rewards_at, BACKBONE_STRENGTHS, corpus, held_out, options, from_top=True)
    strength, (features, correction) = choice.strength, last.values()
    changed = backbone.finish(strength)
    head, sample = _load(layer, correction, strength, features if strength else texts.features, texts, corpus)
    return Repair(strength, choice, [*changed, *head] if strength else [], sample, correction)


def _fit(
    layer: LastLayer,
    features: Tensor,
    rewards: Tensor,
    source: Tensor,
    corpus: Corpus,
    options: DebiasOptions,
    folds: Sequence[int] = (),
) -> Correction:
    """With the components that a CARD model's latents need, if the result is to become one."""
    is_converted = isinstance(layer.scorer, ClassifierScorer) and not options.keep_architecture
    count = max(options.bias_free_size or METHODS[options.method].config["bias_free_size"], options.spurious_size)
    settings: dict[str, Any] = {"folds": folds, "components": count * is_converted, "device": layer.scorer.device}
    with needing_memory("while correcting the last layer", SMALLER_WEIGHTS):
        return once(lambda: fit_correction(features, rewards, source, corpus, **settings))


def _choose(
    rewards_at: Any, grid: Any, corpus: Corpus, held_out: Tensor, options: DebiasOptions, **more: Any
) -> Choice:
    more |= {"max_accuracy_drop": options.max_accuracy_drop, "min_agreement": options.min_agreement}
    return choose_strength(rewards_at, grid, corpus, held_out, given=options.strength, must_help=True, **more)


def _load(
    layer: LastLayer, correction: Correction, strength: float, features: Tensor, texts: SourceTexts, corpus: Corpus
) -> tuple[list[Tensor], Tensor]:
    """Put the correction into the layer at the source's scale. Returns the changed weights, and some features."""
    own, change = spaced_sample(torch.arange(corpus.own_texts)), correction.change
    if strength == 0:
        return [], features[own]
    corrected = with_added(layer, layer.weights, change.share(strength) * change.weights)
    layer.load(match_scale(layer, corrected, features[own], texts.rewards[own], correction.constant))
    return list(layer.module.parameters()), features[own]
