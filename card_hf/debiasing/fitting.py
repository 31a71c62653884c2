"""Change a source's weights, by its last layer or its backbone, at the strength that held-out texts allow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from torch import Tensor

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.data.spool import Selection
from card_hf.debiasing import head, tuning
from card_hf.debiasing.calibration import match_scale, with_added
from card_hf.debiasing.correction import Correction, fit_correction
from card_hf.debiasing.last_layer import LastLayer
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.strength import Tradeoff, allowance_for, choose_strength, weigh
from card_hf.features.shared_work import map_texts
from card_hf.features.tables import spaced_sample
from card_hf.options.debias import DebiasOptions
from card_hf.options.stages import RunSettings
from card_hf.training.strength import EDITS_WHOLE_FROM, CorrectionStrength

# Each is read once more by a tuned backbone.
MOST_TEXTS_FOR_SCALE = 2048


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
    tradeoffs: dict[float, Tradeoff]
    changed: Sequence[Tensor]  # the model's own weights
    unedited_features: Tensor  # [texts, width]: what the last layer now reads, for a sample of the data
    correction: Correction
    applied: CorrectionStrength  # how much of `correction` the last layer now holds
    held_out_corrections: Mapping[int, Correction] = field(default_factory=dict)  # by the fold that each left out

    def held_out_change(self, features: Tensor, folds: Tensor) -> Tensor:
        return head.held_out_change(self.held_out_corrections, features, folds)(self.applied)


def repair_head(
    layer: LastLayer,
    texts: SourceTexts,
    corpus: Corpus,
    options: DebiasOptions,
) -> Repair:
    training, has_correlations = corpus.folds != VALIDATION, bool(corpus.without_twins)
    correction = fit_correction(texts.features, texts.rewards, corpus, training)
    folds = head.held_out_folds(corpus)
    corrections = {VALIDATION: correction}
    corrections |= {k: fit_correction(texts.features, texts.rewards, corpus, corpus.folds != k) for k in folds if k}
    change = head.held_out_change(corrections, texts.features, corpus.folds)

    def rewards_at(strength: CorrectionStrength) -> Tensor:
        return texts.rewards + change(strength)

    strengths = sorted({*head.STRENGTHS, options.strength or 0.0})
    held_out = torch.isin(corpus.folds, torch.tensor(folds))
    edits_whole = _settle(
        {0.0: texts.rewards, 1.0: rewards_at(CorrectionStrength(EDITS_WHOLE_FROM, has_correlations))},
        corpus,
        held_out,
        options,
    )[1][1.0]
    pads_first = broadcast_object_list([edits_whole.allowance_needed <= allowance_for(corpus, options)])[0]
    rewards = {value: rewards_at(CorrectionStrength(value, has_correlations, pads_first)) for value in strengths}
    strength, tradeoffs = _settle(rewards, corpus, held_out, options)

    applied, changed = CorrectionStrength(strength, has_correlations, pads_first), []
    own = spaced_sample(torch.arange(corpus.own_texts))
    if strength > 0:
        corrected = with_added(layer, layer.weights, correction.weights(applied))
        layer.load(match_scale(layer, corrected, texts.features[own], texts.rewards[own], correction.constant))
        changed = list(layer.module.parameters())
    return Repair(strength, tradeoffs, changed, texts.features[own], correction, applied, corrections)


def repair_backbone(
    layer: LastLayer, texts: SourceTexts, corpus: Corpus, lora: LoraConfig | None, run: RunSettings
) -> Repair:
    """Each strength that is tried costs one pass over the validation texts."""
    scorer, held_out = layer.scorer, corpus.folds == VALIDATION
    options = cast(DebiasOptions, run.options)
    backbone = tuning.tune_backbone(scorer, texts.token_ids, texts.rewards, corpus, ~held_out, lora, run)

    def read(function: Callable[[Tensor, Tensor], Tensor], rows: Tensor) -> Tensor:
        return map_texts(function, Selection(texts.token_ids, rows.tolist()), scorer.device, scorer.model.base_model)

    needed = torch.cat([held_out.nonzero()[:, 0], corpus.stripped[held_out]]).unique()
    rewards = {0.0: texts.rewards}
    for value in tuning.STRENGTHS if options.strength is None else filter(None, [options.strength]):
        backbone.set_strength(value)
        found = read(scorer.rewards, needed)
        rewards[value] = texts.rewards.index_put((needed,), found.double())
    strength, tradeoffs = _settle(rewards, corpus, held_out, options)

    changed = backbone.finish(strength)
    correction = fit_correction(texts.features, texts.rewards, corpus, ~held_out)
    own = torch.arange(0, corpus.own_texts, 1 + corpus.own_texts // MOST_TEXTS_FOR_SCALE)
    features = texts.features[own]
    if strength > 0:
        features = read(layer.inputs, own)
        layer.load(match_scale(layer, layer.weights, features, texts.rewards[own], correction.constant))
    changed = [*changed, *layer.module.parameters()] if strength > 0 else []
    return Repair(strength, tradeoffs, changed, features, correction, CorrectionStrength(0.0, False))


def _settle(
    rewards: Mapping[float, Tensor],
    corpus: Corpus,
    held_out: Tensor,
    options: DebiasOptions,
) -> tuple[float, dict[float, Tradeoff]]:
    measured = {value: Measurement(each, corpus, held_out, rewards[0.0]) for value, each in rewards.items()}
    tradeoffs = {value: weigh(each, measured[0.0]) for value, each in measured.items()}
    strength = (
        choose_strength(tradeoffs, allowance_for(corpus, options)) if options.strength is None else options.strength
    )
    return broadcast_object_list([strength])[0], tradeoffs
