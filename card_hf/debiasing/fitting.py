"""Change a source's weights, by its last layer or its backbone too, as far as held-out and trusted pairs allow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from card_hf.closed_form.settling import Settled, Texts, held_out_folds, settle
from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.data.formats import Pair
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.tuning import tune_backbone
from card_hf.evaluation.strength import choose_strength
from card_hf.features.shared_work import map_texts
from card_hf.features.tables import spaced_sample
from card_hf.training.runs import Runs

# Each costs a pass over the texts, so the first that does no damage is taken.
BACKBONE_STRENGTHS = (1.0, 0.75, 0.5, 0.25)


@dataclass(frozen=True)
class Repair:
    settled: Settled
    changed: Sequence[Tensor]  # the model's own weights
    unedited_features: Tensor  # [texts, width]: what the last layer now reads, for a sample of the data
    keeps_backbone: bool  # so that the source's cached features still hold
    rewards: tuple[Tensor, Tensor]  # of the corpus's texts, before and after


def repair(
    layer: LastLayer,
    token_ids: Sequence[Tensor],
    corpus: Corpus,
    trusted: Sequence[Pair],
    runs: Runs,
    limits: dict[str, Any],
    **fitting: Any,
) -> Repair:
    """If the options say so, the backbone learns first. The last layer is then corrected on what it reads.

    `limits` are keywords of `choose_strength`, and `fitting` of `fit_correction`.
    """
    options, scorer = runs.options, layer.scorer
    features = untuned = layer.features(token_ids)
    source, own = layer.rewards(features), spaced_sample(torch.arange(corpus.own_texts))
    trusted_ids = layer.encode([side for pair in trusted for side in pair.examples]) if trusted else ()
    sides = layer.features(trusted_ids) if trusted else features[:0]
    trusted_source = layer.rewards(sides) if trusted else None
    has_targets = any(name not in corpus.held for name in (each.name for each in corpus.biases))
    tunes = options.tunes_backbone and options.strength != 0 and has_targets and bool(corpus.edits or corpus.surrogates)
    fitting |= {"device": scorer.device, "is_forced": options.strength is not None, "limits": limits}
    settled: Settled

    def rewards_after_tuning(strength: float) -> Tensor:
        nonlocal settled, features
        if not strength:
            return source
        backbone.set_strength(strength)
        features = map_texts(layer.inputs, token_ids, scorer.device, scorer.model.base_model)
        settled = settle(Texts(features, layer.rewards(features), source), corpus, strength=strength, **fitting)
        return layer.rewards(features) + settled.held_out_gains(features, corpus.folds)

    if tunes:
        # A tuned backbone has learnt from all folds but one.
        backbone, held_out = tune_backbone(scorer, token_ids, source, corpus, runs), corpus.folds == VALIDATION
        rule = {"given": options.strength, "must_help": True, "from_top": True, **limits}
        choice = choose_strength(rewards_after_tuning, BACKBONE_STRENGTHS, corpus, held_out, **rule)
        if not choice.strength:
            settled = settle(Texts(features := untuned, source, source), corpus, strength=0, **fitting)
        elif trusted:
            sides = map_texts(layer.inputs, trusted_ids, scorer.device, scorer.model.base_model)
        settled = replace(settled, choice=choice)
    else:
        texts, folds = Texts(features, source, source), held_out_folds(corpus)
        settled = settle(texts, corpus, strength=options.strength, folds=folds, **fitting)
    if trusted and options.strength != 0:
        settled = settled.judged_by(Texts(sides, layer.rewards(sides), trusted_source), trusted)
    changed = backbone.finish(settled.strength) if tunes else []
    if not (settled.strength or settled.weights.any()):
        return Repair(settled, [], untuned[own], not tunes, (source, source))
    layer.add(settled.weights, features[own], source[own], settled.correction.constant)
    changed = [*changed * bool(settled.strength), *layer.module.parameters()]
    return Repair(settled, changed, features[own], not tunes, (source, layer.rewards(features)))
