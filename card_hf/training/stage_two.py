"""Stage 2: from an encoder's z_c and preference pairs to a calibrated reward."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import TrainingArguments, set_seed
from transformers.modeling_outputs import SequenceClassifierOutput

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.metrics import latent_dependence
from card_hf.features.extractor import FeatureExtractor
from card_hf.features.tables import in_chunks, spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.model.heads import Float32Module, RewardHead
from card_hf.model.modeling_card import AUTO_MAP, CardRewardModel
from card_hf.options.stages import RunSettings
from card_hf.training.callbacks import KeepBest
from card_hf.training.hinges import hinges_of
from card_hf.training.objective import Objective, fit_offsets
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.runs import FEWEST_STEPS, run, set_length, shared_arguments
from card_hf.training.strength import Strength

# Weight decay times learning rate times steps. Holding the product fixed keeps a long run from underfitting.
DECAY_PER_RUN = 1.5


@dataclass(frozen=True)
class EvaluatedModel:
    model: CardRewardModel
    validation: Measurement  # on the validation pairs
    dependence: dict[str, float]  # of z_c on each surrogate, on their texts


class HeadOnly(nn.Module):
    """A model's reward MLP as the trainer sees it, which keeps the backbone out of the checkpoints and of DDP."""

    def __init__(self, score: RewardHead, latent_size: int) -> None:
        super().__init__()
        self.score, self.calibrate = score, score.calibrate
        # Part of a checkpoint's fingerprint, so a change here would keep interrupted runs from resuming.
        self.config = CardConfig(feature_size=latent_size, encoder_type="identity", auto_map=AUTO_MAP)

    def forward(self, z_c: Tensor) -> SequenceClassifierOutput:
        return SequenceClassifierOutput(logits=self.score(z_c))


def vanilla_model(extractor: FeatureExtractor, features: Tensor, corpus: Corpus, **fields: Any) -> CardRewardModel:
    """A model for stage 2 whose z_c is the standardised features."""
    model = CardRewardModel(CardConfig(**extractor.config.settings() | fields), extractor.backbone)
    model.to(extractor.device).latent_encoder.standardize.fit(features[spaced_sample(corpus.train.examples())])
    return model


def debiased_objective(corpus: Corpus, strength: Strength, *, uses_offsets: bool) -> Objective:
    pairs = corpus.augmented_pairs() if strength.uses_twins else corpus.train
    offsets = strength.offset_share * fit_offsets(corpus.surrogates, pairs, corpus.edits) if uses_offsets else None
    tied = [each.name for each in corpus.biases if each.is_tied]
    hinges = hinges_of(corpus.edits, tied, corpus.surrogates if uses_offsets else ())
    return Objective(f"strength-{strength.value:g}", pairs, offsets, hinges if strength.uses_twins else None)


def train_stage_two(
    model: CardRewardModel, features: Tensor, corpus: Corpus, objective: Objective, settings: RunSettings
) -> EvaluatedModel:
    """Train and calibrate `model`'s reward MLP."""
    features = features if objective.no_better else features[: corpus.stage_one_size]
    z_c = in_chunks(lambda chunk: model.encode(features=chunk).z_c, features, model.device)
    training = objective.columns(z_c, "z_c")
    validation = replace(objective, pairs=corpus.validation, no_better=None).columns(z_c, "z_c")
    _draw_weights(model.score, settings.options.seed)
    head, options = HeadOnly(model.score, z_c.shape[1]), settings.options
    with shared_arguments(f"stage2-{objective.name}", settings) as shared:
        args = TrainingArguments(
            **shared,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=options.per_device_train_batch_size,
            per_device_eval_batch_size=4096,
            eval_strategy="steps",
        )
        set_length(args, options.max_steps, len(training["margin"]))
        default_decay = DECAY_PER_RUN / (args.learning_rate * max(args.max_steps, FEWEST_STEPS))
        args.weight_decay = default_decay if options.weight_decay is None else options.weight_decay
        model.score = run(CardRewardTrainer(head, args, training, validation, callbacks=[KeepBest(head.score)])).score
    model.calibrate(in_chunks(model.score, z_c, model.device)[corpus.train.examples()])
    rewards = in_chunks(model.score, z_c, model.device)[:, 0]
    dependence = latent_dependence(z_c, corpus.surrogates, corpus.validation.examples())
    return EvaluatedModel(model.eval(), on_validation(rewards, corpus), dependence)


def on_validation(rewards: Tensor, corpus: Corpus) -> Measurement:
    """Of the validation pairs alone, whose texts have no edits."""
    validated = replace(corpus.with_pairs(corpus.is_validation), edits=corpus.edits.where(lambda _: False))
    return Measurement(rewards, validated, corpus.folds == VALIDATION)


def _draw_weights(head: RewardHead, seed: int) -> None:
    """The weights that a new `CardRewardModel` has after this seed: it draws them once, and again in `post_init`."""
    set_seed(seed)
    for module in 2 * list(head.cpu().modules()):
        if isinstance(module, Float32Module):
            module.reset_parameters()
