"""Stage 1 as `card_hf.train` runs it: `CardVAETrainer`, with the arguments that the job's options give."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass

from peft import LoraConfig
from transformers import PreTrainedModel, set_seed

from card_hf.corpus.corpus import Corpus
from card_hf.features.extractor import FeatureExtractor, TextFeatures
from card_hf.model.modeling_card import CardRewardModel
from card_hf.training.arguments import LENGTH, CardVAETrainingArguments
from card_hf.training.parts import recomputes_layers
from card_hf.training.precision import learning_precision, scales_loss
from card_hf.training.runs import run, set_length, stage_one_arguments
from card_hf.training.sharding import set_aside, sharing_weights
from card_hf.training.stages import RunSettings
from card_hf.training.strength import Strength
from card_hf.training.vae_start import FeaturisedCorpus, start_as_a_rotation, vae_config
from card_hf.training.vae_trainer import REFINING_LENGTH, CardVAETrainer
from card_hf.vae import linear_start
from card_hf.vae.modeling import CardVAE

# Beside a token decoder, encoding cached features costs next to nothing, and a small sample would make HSIC noise.
TEXTS_FOR_HSIC = 1024


@dataclass(frozen=True)
class StageOne:
    vae: CardVAE
    start: linear_start.LinearSolution | None

    def reward_model(self, strength: Strength) -> CardRewardModel:
        """A model for stage 2 to finish."""
        model = self.vae.to_reward_model()
        if self.start is not None:
            linear_start.weaken(model.latent_encoder, self.start, strength.encoder_share)
        return model


def train_stage_one(
    extractor: FeatureExtractor,
    texts: TextFeatures,
    corpus: Corpus,
    settings: RunSettings,
    strength: Strength,
    lora: LoraConfig | None = None,
    language_model: PreTrainedModel | None = None,
) -> StageOne:
    """Where the strength can be adjusted afterwards, it trains at full strength."""
    given, options, method = FeaturisedCorpus(corpus, texts), settings.options, settings.method
    with ExitStack() as stack:
        dtype = extractor.require_backbone().dtype
        arguments = stack.enter_context(
            stage_one_arguments(settings, method.vae_arguments, has_backbone=options.tunes_backbone)
        )
        arguments["fp16"] = options.tunes_backbone and scales_loss(dtype, extractor.device)
        checkpointing = options.tunes_backbone and recomputes_layers(
            extractor.require_backbone(), options.gradient_checkpointing
        )
        args = CardVAETrainingArguments(**arguments, activation_checkpointing=checkpointing)
        # The pooling may skip a backbone's last layers or its other towers.
        args.ddp_find_unused_parameters = options.tunes_backbone and not options.use_peft
        length = REFINING_LENGTH if strength.is_adjustable else LENGTH
        set_length(args, options.vae_max_steps, len(corpus.stage_one), length)
        if method.decodes_tokens and not options.tunes_backbone:
            args.decoded_batch_size = args.per_device_train_batch_size
            # Equal batches, as an epoch's short last one would be noise too.
            batches = max(len(corpus.stage_one) // TEXTS_FOR_HSIC, 1) * args.world_size
            args.per_device_train_batch_size = max(args.decoded_batch_size, math.ceil(len(corpus.stage_one) / batches))
        vae = _new_vae(extractor, given, settings, lora, language_model)
        if options.tunes_backbone:
            stack.enter_context(learning_precision(vae.require_backbone(), dtype, extractor.device))
            stack.enter_context(set_aside(() if options.use_peft else extractor.require_backbone().parameters()))
        trainer = CardVAETrainer(
            vae, args, given, strength=strength.penalty_share, starts_linearly=method.starts_linearly
        )
        vae = run(trainer, options.max_batch_tokens)
    if not options.tunes_backbone:
        vae.attach_backbone(extractor.backbone)
    vae.freeze()
    return StageOne(vae.eval(), trainer.start)


def _new_vae(
    extractor: FeatureExtractor,
    given: FeaturisedCorpus,
    settings: RunSettings,
    lora: LoraConfig | None,
    language_model: PreTrainedModel | None,
) -> CardVAE:
    options, backbone = settings.options, None
    sizes = {"bias_free_size": options.bias_free_size, "spurious_size": options.spurious_size}
    config = vae_config(extractor.config, given, settings.method, sizes)
    set_seed(options.seed)
    if options.tunes_backbone:
        # LoRA leaves the weights as they are, so the baseline's will do.
        backbone = (copy.deepcopy if lora is None else sharing_weights)(extractor.require_backbone())
    else:
        # A frozen backbone stays out of the trainer, and so out of its checkpoints and of DDP.
        config.text_config = None
    vae = CardVAE(config, backbone, language_model)
    if lora is not None:
        vae.add_lora(lora)
    elif backbone is not None:
        backbone.requires_grad_(True)
    if settings.method.decodes_tokens:
        start_as_a_rotation(vae)
    return vae
