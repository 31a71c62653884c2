"""After stage 2: hold the biases that nobody named, and keep as much of each correlation as trusted pairs support.

Both take a linear term in the encoder's input, which joins z_c as one more latent. That is how the real quality that
went into z_s comes back.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from card_hf.closed_form.settling import Texts, settle
from card_hf.corpus.building import Purpose, build_corpus
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.evaluation.controlled import bradley_terry_weights
from card_hf.evaluation.trusted import Ruling
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.model.heads import LatentEncoder, RewardHead
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.texts import TrainingTexts

Reader = Callable[[Sequence[Example]], Tensor]


def check_amendable(model: CardRewardModel) -> None:
    if model.config.encoder_type == "mlp":
        raise InputError("Trusted pairs need a linear encoder, as what they give back is linear in the features.")


def rewards_from(model: CardRewardModel, features: Tensor) -> Tensor:
    return in_chunks(lambda chunk: model(features=chunk).logits, features, model.device)[:, 0]


def amend(model: CardRewardModel, texts: TrainingTexts, features_of: Reader, baseline: Reader | None) -> Ruling | None:
    """In place. `baseline` gives the rewards of a model without debiasing, which no held bias may exceed."""
    trusted, trained = texts.data.trusted, {each.name for each in texts.corpus.removed_correlations}
    # Training has dealt with the named biases, so all are held.
    corpus = build_corpus(texts.data, [], Purpose.DEBIAS, texts.seed, held=[*texts.surrogates, *texts.plan.held])
    weighed = {"length": corpus.lengths[:, None]} if texts.plan.weighs_length else {}
    weighed |= {each.name: each.values for each in corpus.surrogates if each.name in trained and trusted}

    def read(examples: Sequence[Example]) -> Texts:
        features = features_of(examples)
        rewards = rewards_from(model, features).double()
        prepared = in_chunks(model.latent_encoder.prepare, features, model.device)
        return Texts(prepared, rewards, baseline(examples).double() if baseline else None)

    own = read(corpus.examples)
    if own.source is None:
        # What the labels pay for the surrogates stands in for a baseline.
        values = torch.cat([own.features[:, :0], *(weighed[name] for name in weighed if name in trained)], 1).double()
        paid = bradley_terry_weights((values[corpus.pairs.chosen] - values[corpus.pairs.rejected]).numpy())
        own = own._replace(source=own.rewards + values @ torch.from_numpy(paid) / model.score.calibration.std.item())
    settled = settle(
        own,
        replace(corpus, surrogates=[]),
        strength=1.0,
        weighed=weighed,
        gone=[each.name for each in texts.surrogates],
    )
    if trusted:
        sides = read([side for pair in trusted for side in pair.examples])
        settled = settled.judged_by(sides, trusted)
    _add_latent(model, settled.weights.float())
    sample = spaced_sample(corpus.train.examples())
    model.calibrate(own.rewards[sample] + own.features[sample].double() @ settled.weights)
    return settled.ruling


@torch.no_grad()
def _add_latent(model: CardRewardModel, weights: Tensor) -> None:
    """The reward gains `weights` times the encoder's input."""
    config, device, size = model.config, model.device, model.config.bias_free_size
    old = model.latent_encoder.state_dict() | {f"score.{name}": each for name, each in model.score.state_dict().items()}
    if config.encoder_type == "identity":
        config.encoder_type, config.spurious_size = "linear", 1
        old["bias_free.layers.0.weight"] = torch.eye(2 * size, size)
    config.bias_free_size, config.reward_hidden_size = size + 1, config.reward_hidden_size + 2
    encoder, head = LatentEncoder(config), RewardHead(config)
    for name, new in (
        encoder.state_dict() | {f"score.{name}": each for name, each in head.state_dict().items()}
    ).items():
        new.zero_()
        if (kept := old.get(name)) is not None:
            # The rows of z_c's head are its means and then its variances.
            new, kept = (each.unflatten(0, (2, -1)) if name.startswith("bias_free") else each for each in (new, kept))
            new[tuple(map(slice, kept.shape))] = kept
    encoder.bias_free.output.weight[size] = weights
    add_to_reward(head, latent=size, units=slice(-2, None))
    model.latent_encoder, model.score = encoder.requires_grad_(False).to(device), head.to(device)


@torch.no_grad()
def add_to_reward(head: Any, latent: int, units: slice) -> None:
    """Two hidden `units` of a `RewardHead` pass that latent on, as LeakyReLU(z) - LeakyReLU(-z) is linear in z."""
    (hidden, activation, output), signs = head.layers, torch.tensor([1.0, -1.0])
    hidden.weight[units].zero_()[:, latent] = signs
    output.weight[0, units] = signs * head.calibration.std / (1 + activation.negative_slope)
