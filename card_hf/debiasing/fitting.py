"""Change a source's weights, by its last layer or its backbone, at the strength that held-out texts allow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor

from card_hf.data.spool import Selection
from card_hf.debiasing import head, tuning
from card_hf.debiasing.calibration import match_scale, with_added
from card_hf.debiasing.corpus import VALIDATION, DebiasCorpus
from card_hf.debiasing.correction import Correction, fit_correction
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.selection import Tradeoff, allowance_for, choose_strength, weigh
from card_hf.features.shared_work import map_texts
from card_hf.features.tables import spaced_sample
from card_hf.options.stages import StrengthSettings
from card_hf.training.strength import EDITS_WHOLE_FROM, CorrectionStrength

# Each is read once more by a tuned backbone.
MOST_TEXTS_FOR_SCALE = 2048


@dataclass(frozen=True)
class SourceTexts:
    """What the source makes of each example of a corpus."""

    token_ids: Sequence[Tensor]
    features: Tensor  # [examples, width], its last layer's input
    rewards: Tensor  # [examples]


@dataclass(frozen=True)
class Repair:
    strength: float
    tradeoffs: dict[float, Tradeoff]
    held_out: Tensor  # [examples], a mask
    rewards: Mapping[float, Tensor]  # by strength; only those of held-out examples count
    changed: Sequence[Tensor]  # the model's own weights
    unedited_features: Tensor  # [texts, width]: what the last layer now reads, for a sample of the data
    correction: Correction
    applied: CorrectionStrength  # how much of `correction` the last layer now holds


def repair_head(
    layer: LastLayer,
    texts: SourceTexts,
    corpus: DebiasCorpus,
    settings: StrengthSettings,
) -> Repair:
    training, has_correlations = corpus.folds != VALIDATION, bool(corpus.without_twins)
    correction = fit_correction(texts.features, texts.rewards, corpus, training)
    folds = head.held_out_folds(corpus)
    rewards_at = head.cross_validate(texts.features, texts.rewards, corpus, folds, correction)
    strengths = sorted({*head.STRENGTHS, settings.given or 0.0})
    held_out = torch.isin(corpus.folds, torch.tensor(folds))
    edits_whole = weigh(
        rewards_at(CorrectionStrength(EDITS_WHOLE_FROM, has_correlations)), texts.rewards, corpus, held_out
    )
    pads_first = broadcast_object_list([edits_whole.allowance_needed <= allowance_for(corpus, settings)])[0]
    rewards = {value: rewards_at(CorrectionStrength(value, has_correlations, pads_first)) for value in strengths}
    strength, tradeoffs = _settle(rewards, corpus, held_out, settings)

    applied, changed = CorrectionStrength(strength, has_correlations, pads_first), []
    own = spaced_sample(torch.arange(corpus.own_texts))
    if strength > 0:
        corrected = with_added(layer, layer.weights, correction.weights(applied))
        layer.load(match_scale(layer, corrected, texts.features[own], texts.rewards[own], correction.constant))
        changed = list(layer.module.parameters())
    return Repair(strength, tradeoffs, held_out, rewards, changed, texts.features[own], correction, applied)


def repair_backbone(
    backbone: tuning.TunableBackbone,
    layer: LastLayer,
    texts: SourceTexts,
    corpus: DebiasCorpus,
    settings: StrengthSettings,
) -> Repair:
    """`backbone` is trained already. Each strength that is tried costs one pass over the validation texts."""
    scorer, held_out = layer.scorer, corpus.folds == VALIDATION

    def read(function: Callable[[Tensor, Tensor], Tensor], rows: Tensor) -> Tensor:
        return map_texts(function, Selection(texts.token_ids, rows.tolist()), scorer.device, scorer.model.base_model)

    needed = torch.cat([held_out.nonzero()[:, 0], corpus.undone[held_out]]).unique()
    rewards = {0.0: texts.rewards}
    for value in tuning.STRENGTHS if settings.given is None else filter(None, [settings.given]):
        backbone.set_strength(value)
        found = read(scorer.rewards, needed)
        rewards[value] = texts.rewards.index_put((needed,), found.double())
    strength, tradeoffs = _settle(rewards, corpus, held_out, settings)

    changed = backbone.finish(strength)
    correction = fit_correction(texts.features, texts.rewards, corpus, ~held_out)
    own = torch.arange(0, corpus.own_texts, 1 + corpus.own_texts // MOST_TEXTS_FOR_SCALE)
    features = texts.features[own]
    if strength > 0:
        features = read(layer.inputs, own)
        layer.load(match_scale(layer, layer.weights, features, texts.rewards[own], correction.constant))
    changed = [*changed, *layer.module.parameters()] if strength > 0 else []
    return Repair(strength, tradeoffs, held_out, rewards, changed, features, correction, CorrectionStrength(0.0, False))


def _settle(
    rewards: Mapping[float, Tensor],
    corpus: DebiasCorpus,
    held_out: Tensor,
    settings: StrengthSettings,
) -> tuple[float, dict[float, Tradeoff]]:
    tradeoffs = {value: weigh(each, rewards[0.0], corpus, held_out) for value, each in rewards.items()}
    strength = choose_strength(tradeoffs, allowance_for(corpus, settings)) if settings.given is None else settings.given
    return broadcast_object_list([strength])[0], tradeoffs
