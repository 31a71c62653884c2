"""Stage 2 as `card_hf.train` runs it: `CardRewardTrainer`, with the arguments that the job's options give."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.modeling_outputs import SequenceClassifierOutput

from card_hf.corpus.corpus import VALIDATION, Corpus
from card_hf.evaluation.measurement import Measurement
from card_hf.evaluation.metrics import latent_dependence
from card_hf.features.extractor import FeatureExtractor
from card_hf.features.tables import spaced_sample
from card_hf.model.configuration_card import CardConfig
from card_hf.model.heads import RewardHead
from card_hf.model.modeling_card import AUTO_MAP, CardRewardModel
from card_hf.training.arguments import LENGTH
from card_hf.training.callbacks import KeepBest
from card_hf.training.latent_pairs import LatentPairs
from card_hf.training.objective import Objective
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.runs import run, set_length, shared_arguments
from card_hf.training.stages import RunSettings
from card_hf.vae.modeling import draw_weights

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


def train_stage_two(
    model: CardRewardModel, features: Tensor, corpus: Corpus, objective: Objective, settings: RunSettings
) -> EvaluatedModel:
    """Train and calibrate `model`'s reward MLP."""
    pairs = LatentPairs.of(model, features, corpus, objective)
    draw_weights(model.score, settings.options.seed)
    head, options = HeadOnly(model.score, pairs.z_c.shape[1]), settings.options
    with shared_arguments(f"stage2-{objective.name}", settings) as shared:
        args = TrainingArguments(
            **shared,
            learning_rate=options.learning_rate,
            per_device_train_batch_size=options.per_device_train_batch_size,
            per_device_eval_batch_size=4096,
            eval_strategy="steps",
        )
        set_length(args, options.max_steps, len(pairs.training()["margin"]))
        default_decay = DECAY_PER_RUN / (args.learning_rate * max(args.max_steps, LENGTH[1]))
        args.weight_decay = default_decay if options.weight_decay is None else options.weight_decay
        model.score = run(CardRewardTrainer(head, args, pairs, callbacks=[KeepBest(head.score)])).score
    # A run that an earlier release finished was calibrated on other texts.
    pairs.calibrate(model.score)
    dependence = latent_dependence(pairs.z_c, corpus.surrogates, corpus.validation.examples())
    return EvaluatedModel(model.eval(), on_validation(pairs.rewards(model.score), corpus), dependence)


def on_validation(rewards: Tensor, corpus: Corpus) -> Measurement:
    """Of the validation pairs alone, whose texts have no edits."""
    validated = replace(corpus.with_pairs(corpus.is_validation), edits=corpus.edits.where(lambda _: False))
    return Measurement(rewards, validated, corpus.folds == VALIDATION)
