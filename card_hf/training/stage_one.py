"""Stage 1: from features and surrogates to an encoder whose z_c is free of them."""

import copy
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel, set_seed

from card_hf.corpus.corpus import Corpus
from card_hf.data.spool import Selection
from card_hf.features.extractor import FeatureExtractor, TextFeatures
from card_hf.features.tables import ROWS_PER_CHUNK, spaced_sample
from card_hf.model.modeling_card import CardRewardModel
from card_hf.options.stages import RunSettings
from card_hf.training.arguments import CardVAETrainingArguments
from card_hf.training.batches import IndexedColumn
from card_hf.training.precision import learning_precision, scales_loss
from card_hf.training.runs import run, set_length, stage_one_arguments
from card_hf.training.sharding import set_aside, sharing_weights
from card_hf.training.strength import Strength
from card_hf.training.vae_trainer import CardVAETrainer
from card_hf.vae import linear_start
from card_hf.vae.configuration import CardVAEConfig
from card_hf.vae.modeling import CardVAE

# Epochs, and the fewest steps, for a VAE that only refines its linear start.
REFINING_LENGTH = (1, 60)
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
    vae, options = _new_vae(extractor, texts, corpus, settings, lora, language_model), settings.options
    start = _start_linearly(vae, texts.features, corpus, strength) if settings.method.starts_linearly else None
    if settings.method.decodes_tokens:
        _start_as_a_rotation(vae)
    with ExitStack() as stack:
        method, dtype = settings.method, extractor.require_backbone().dtype
        arguments = stack.enter_context(
            stage_one_arguments(settings, method.vae_arguments, has_backbone=options.tunes_backbone)
        )
        if options.tunes_backbone:
            arguments["fp16"] = scales_loss(dtype, extractor.device)
            stack.enter_context(learning_precision(vae.require_backbone(), dtype, extractor.device))
            stack.enter_context(set_aside(() if options.use_peft else extractor.require_backbone().parameters()))
        checkpointing = options.tunes_backbone and options.gradient_checkpointing
        args = CardVAETrainingArguments(**arguments, activation_checkpointing=checkpointing)
        # The pooling may skip a backbone's last layers or its other towers.
        args.ddp_find_unused_parameters = options.tunes_backbone and not options.use_peft
        args.hsic_weight *= strength.penalty_share
        args.twin_weight *= strength.penalty_share
        length = REFINING_LENGTH if strength.is_adjustable else ()
        set_length(args, options.vae_max_steps, len(corpus.stage_one), *length)
        if settings.method.decodes_tokens and not options.tunes_backbone:
            args.decoded_batch_size = args.per_device_train_batch_size
            # Equal batches, as an epoch's short last one would be noise too.
            batches = max(len(corpus.stage_one) // TEXTS_FOR_HSIC, 1) * args.world_size
            args.per_device_train_batch_size = max(args.decoded_batch_size, math.ceil(len(corpus.stage_one) / batches))
        vae = run(CardVAETrainer(vae, args, _columns(texts, corpus, reads_tokens=options.tunes_backbone)))
    if not options.tunes_backbone:
        vae.attach_backbone(extractor.backbone)
    vae.freeze()
    return StageOne(vae.eval(), start)


def _new_vae(
    extractor: FeatureExtractor,
    texts: TextFeatures,
    corpus: Corpus,
    settings: RunSettings,
    lora: LoraConfig | None,
    language_model: PreTrainedModel | None,
) -> CardVAE:
    fields = extractor.config.settings() | dict(settings.method.config)
    fields["bias_free_size"] = settings.options.bias_free_size or min(fields["bias_free_size"], fields["feature_size"])
    if texts.decoder_ids is not None:
        fields["decoder_vocabulary"] = sorted({token for ids in texts.decoder_ids for token in ids.tolist()})
    config = CardVAEConfig(
        **fields | {"spurious_size": settings.options.spurious_size},
        surrogate_sizes=[surrogate.values.shape[1] for surrogate in corpus.surrogates],
    )
    set_seed(settings.options.seed)
    if not settings.options.tunes_backbone:
        # A frozen backbone stays out of the trainer, and so out of its checkpoints and of DDP.
        config.text_config = None
        return CardVAE(config, language_model=language_model)
    # LoRA leaves the weights as they are, so the baseline's will do.
    copied = copy.deepcopy if lora is None else sharing_weights
    vae = CardVAE(config, copied(extractor.require_backbone()), language_model)
    if lora is None:
        vae.require_backbone().requires_grad_(True)
    else:
        vae.add_lora(lora)
    return vae


@torch.no_grad()
def _start_as_a_rotation(vae: CardVAE) -> None:
    """At random, and knowing nothing of S. A Gaussian matrix would all but lose some directions of the features."""
    means, log_variances = vae.latent_encoder.bias_free.output.weight.chunk(2)
    torch.nn.init.orthogonal_(means)
    log_variances.zero_()


def _start_linearly(vae: CardVAE, features: Tensor, corpus: Corpus, strength: Strength) -> linear_start.LinearSolution:
    positions, encoder, surrogates = corpus.stage_one, vae.latent_encoder, corpus.values()
    encoder.standardize.fit(features[spaced_sample(positions)])
    chunks = ((encoder.prepare(features[rows]), surrogates[rows]) for rows in positions.split(ROWS_PER_CHUNK))
    solution = linear_start.solve(chunks, vae.config.bias_free_size, vae.config.spurious_size)
    if not strength.starts_erased:
        solution = replace(solution, bias_free=solution.components)
    # Eigenvectors can differ in sign between machines.
    shared: linear_start.LinearSolution = broadcast_object_list([solution])[0]
    linear_start.start_from(vae, shared)
    return shared


def _columns(texts: TextFeatures, corpus: Corpus, *, reads_tokens: bool) -> dict[str, IndexedColumn]:
    tables: dict[str, Any] = {"surrogates": corpus.values(), "features": texts.features}
    if reads_tokens:
        tables["input_ids"] = texts.token_ids
    if texts.decoder_ids is not None:
        tables["decoder_input_ids"] = texts.decoder_ids
    size = corpus.stage_one_size
    tables = {
        name: rows[:size] if isinstance(rows, Tensor) else Selection(rows, range(size)) for name, rows in tables.items()
    }
    rows, partners = (corpus.stage_one, None) if corpus.twins is None else corpus.twins.links(corpus.stage_one)
    columns = {name: IndexedColumn(table, rows) for name, table in tables.items()}
    if partners is not None:
        text_column = "input_ids" if reads_tokens else "features"
        columns[f"twin_{text_column}"] = IndexedColumn(tables[text_column], partners)
    return columns
