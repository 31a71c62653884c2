"""Change a source's weights, by its last layer or its backbone too, at the strength that held-out texts allow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from card_hf.corpus.corpus import NEVER_HELD_OUT, VALIDATION, Corpus
from card_hf.debiasing.correction import Correction, fit_correction
from card_hf.debiasing.last_layer import LastLayer
from card_hf.debiasing.tuning import tune_backbone
from card_hf.errors import SMALLER_WEIGHTS, needing_memory
from card_hf.evaluation.intervals import FEWEST_GROUPS
from card_hf.evaluation.strength import Choice, choose_strength
from card_hf.features.shared_work import map_texts, once
from card_hf.features.tables import spaced_sample
from card_hf.training.runs import Runs

HEAD_STRENGTHS = tuple(step / 20 for step in range(21))
# Each costs a pass over the texts, so the first that does no damage is taken.
BACKBONE_STRENGTHS = (1.0, 0.75, 0.5, 0.25)
# From this many validation pairs on, further folds would add little.
ENOUGH_PAIRS = 3000


@dataclass(frozen=True)
class Repair:
    choice: Choice
    correction: Correction
    changed: Sequence[Tensor]  # the model's own weights
    unedited_features: Tensor  # [texts, width]: what the last layer now reads, for a sample of the data
    keeps_backbone: bool  # so that the source's cached features still hold


def held_out_folds(corpus: Corpus) -> list[int]:
    """A further fold costs little, so each fold of the training pairs is held out in its turn too."""
    is_enough = corpus.validation_groups >= FEWEST_GROUPS and len(corpus.validation) >= ENOUGH_PAIRS
    if corpus.has_own_validation or is_enough:
        return [VALIDATION]
    return [fold for fold in corpus.folds.unique().tolist() if fold != NEVER_HELD_OUT]


def repair(
    layer: LastLayer, token_ids: Sequence[Tensor], corpus: Corpus, runs: Runs, *, components: int, **limits: Any
) -> Repair:
    """If the options say so, the backbone learns first. The last layer is then corrected on what it reads.

    `components` is how many latents a CARD model will need, and `limits` are those of `choose_strength`.
    """
    options, scorer, features = runs.options, layer.scorer, layer.features(token_ids)
    source, own = layer.rewards(features), spaced_sample(torch.arange(corpus.own_texts))
    tunes = options.tunes_backbone and options.strength != 0 and bool(corpus.edits or corpus.surrogates)
    # A tuned backbone has learnt from all folds but one.
    folds, sample = [VALIDATION] if tunes else held_out_folds(corpus), features[own]
    choose = partial(choose_strength, corpus=corpus, held_out=torch.isin(corpus.folds, torch.tensor(folds)), **limits)

    def corrected(features: Tensor) -> Correction:
        settings: dict[str, Any] = {"folds": folds, "components": components, "device": scorer.device}
        with needing_memory("while correcting the last layer", SMALLER_WEIGHTS):
            return once(lambda: fit_correction(features, layer.rewards(features), source, corpus, **settings))

    def rewards_after_tuning(strength: float) -> Tensor:
        nonlocal correction, features
        if not strength:
            return source
        backbone.set_strength(strength)
        features = map_texts(layer.inputs, token_ids, scorer.device, scorer.model.base_model)
        correction = corrected(features)
        return layer.rewards(features) + correction.held_out_gains(features, corpus.folds)(strength)

    changed: list[Tensor] = []
    if tunes:
        backbone = tune_backbone(scorer, token_ids, source, corpus, runs)
        choice = choose(rewards_after_tuning, BACKBONE_STRENGTHS, given=options.strength, must_help=True, from_top=True)
        changed = backbone.finish(choice.strength)
    else:
        gains_at = (correction := corrected(features)).held_out_gains(features, corpus.folds)
        choice = choose(lambda each: source + gains_at(each), HEAD_STRENGTHS, given=options.strength, must_help=True)
    if not choice.strength:
        return Repair(choice, correction, [], sample, keeps_backbone=not tunes)
    change = correction.change
    layer.add(change.share(choice.strength) * change.weights, features[own], source[own], correction.constant)
    return Repair(choice, correction, [*changed, *layer.module.parameters()], features[own], keeps_backbone=not tunes)
