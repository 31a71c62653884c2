"""Stage 2 of a `train` call: from an encoder to a calibrated reward model with its validation figures."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import TrainingArguments, set_seed

from card_hf.data.corpus import PairSet
from card_hf.evaluation.metrics import Metrics, measure
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.callbacks import KeepBest
from card_hf.training.offsets import fit_surrogate_reward
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.rows import IndexedColumn, in_chunks, spaced_sample
from card_hf.training.runs import FEWEST_STEPS, run, set_length, shared_arguments
from card_hf.training.strength import offset_share
from card_hf.training.workspace import Workspace

# Weight decay times learning rate times steps. Holding the product fixed keeps a long run from underfitting.
DECAY_PER_RUN = 1.5


@dataclass(frozen=True)
class Fit:
    model: CardRewardModel
    validation: Metrics


def plain_model(work: Workspace, **settings: Any) -> CardRewardModel:
    """An untrained model whose z_c is the standardised features."""
    set_seed(work.options.seed)
    reader = work.pretrained.reader
    model = CardRewardModel(CardConfig(**reader.config.settings() | settings), reader.backbone).to(reader.device)
    model.latent_encoder.standardize.fit(work.features[spaced_sample(work.corpus.train.examples())])
    return model


def fit_vanilla(work: Workspace) -> Fit:
    return fit_reward("vanilla", work, plain_model(work), work.features, work.corpus.train)


def fit_debiased(work: Workspace, model: CardRewardModel, strength: float) -> Fit:
    corpus = work.corpus
    features = work.features_of(model) if work.options.use_peft else work.features
    pairs = corpus.train.with_twins(corpus.twins) if corpus.twins is not None and strength > 0 else corpus.train
    offsets = None
    if work.method.uses_offsets:
        offsets = offset_share(strength) * fit_surrogate_reward(corpus.values(), pairs)
    return fit_reward(f"strength-{strength:g}", work, model, features, pairs, offsets)


def fit_reward(
    name: str,
    work: Workspace,
    model: CardRewardModel,
    features: Tensor,
    pairs: PairSet,
    offsets: Tensor | None = None,
    targets: Tensor | None = None,
) -> Fit:
    """Train `model`'s reward MLP in place.

    `offsets` join its rewards inside the loss, and `targets` replace the labels. Each has a value for every example.
    """
    corpus, options = work.corpus, work.options
    z_c = in_chunks(lambda chunk: model.encode(features=chunk).z_c, features, model.device)

    def rows(pair_set: PairSet) -> dict[str, Any]:
        explained = 0.0 if offsets is None else offsets[pair_set.chosen] - offsets[pair_set.rejected]
        return {
            "chosen_z_c": IndexedColumn(z_c, pair_set.chosen),
            "rejected_z_c": IndexedColumn(z_c, pair_set.rejected),
            "margin": pair_set.margin - explained,
        } | ({} if targets is None else {"gap": targets[pair_set.chosen] - targets[pair_set.rejected]})

    set_seed(options.seed)
    heads = CardRewardModel(CardConfig(feature_size=z_c.shape[1], encoder_type="identity"))
    with shared_arguments(f"stage2-{name}", options, work.output_dir) as shared:
        args = TrainingArguments(
            **shared,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=options.per_device_train_batch_size,
            per_device_eval_batch_size=4096,
            eval_strategy="steps",
        )
        set_length(args, options.max_steps, len(pairs))
        default_decay = DECAY_PER_RUN / (args.learning_rate * max(args.max_steps, FEWEST_STEPS))
        args.weight_decay = default_decay if options.weight_decay is None else options.weight_decay
        callbacks = [KeepBest(heads.score)]
        heads = run(CardRewardTrainer(heads, args, rows(pairs), rows(corpus.validation), callbacks=callbacks))
    model.score.load_state_dict(heads.score.state_dict())
    model.calibrate(in_chunks(model.score, z_c, model.device)[corpus.train.examples()])
    rewards = in_chunks(model.score, z_c, model.device)[:, 0]
    return Fit(model.eval(), measure(rewards, z_c, corpus.surrogates, corpus.validation))
