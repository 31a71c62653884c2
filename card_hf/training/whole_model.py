"""A stock classifier as `card_hf.train` trains it: `CardRewardTrainer`, with the arguments that the options give."""

import re
from dataclasses import replace

import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForSequenceClassification, PreTrainedModel, set_seed
from trl import RewardConfig

from card_hf.checkpoints.weights import without_load_report
from card_hf.errors import InputError, loading
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import default_dtype
from card_hf.training.arguments import BACKBONE_LENGTH, WARMUP_SHARE
from card_hf.training.parts import recomputes_layers
from card_hf.training.precision import check_tunable, learning_precision, scales_loss
from card_hf.training.pretrained import ALL_LINEAR, lora_config, tuned_parts
from card_hf.training.reward_rows import ClassifierRows
from card_hf.training.reward_trainer import CardRewardTrainer
from card_hf.training.runs import run, set_length, shared_arguments
from card_hf.training.stages import RunSettings
from card_hf.training.texts import TrainingTexts


def load_classifier(settings: RunSettings, device: torch.device) -> tuple[PreTrainedModel, LoraConfig | None]:
    """The backbone under a new head, with only the parts that are to learn unfrozen."""
    options, name = settings.options, str(settings.options.backbone or settings.method.backbone)
    set_seed(options.seed)
    with loading(name), without_load_report():
        given = {"dtype": options.dtype or default_dtype(device), "trust_remote_code": False}
        model, found = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=1, ignore_mismatched_sizes=True, output_loading_info=True, **given
        )
        # The head is new, and a pooler may be.
        drawn = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        if lacking := [key for key in drawn if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key]:
            raise InputError(f"it lacks weights, such as {min(lacking)}.")
    check_tunable(model.dtype)
    backbone = model.base_model.requires_grad_(False)
    limit_batches(backbone, options.max_batch_tokens)
    if (lora := lora_config(options, backbone)) is None:
        for part in tuned_parts(backbone, options.tune_layers):
            part.requires_grad_()
    elif isinstance(names := lora.target_modules, str) and names != ALL_LINEAR:
        lora = replace(lora, target_modules=rf"{re.escape(model.base_model_prefix)}\.(?:{names})")
    return model, lora


def train_classifier(
    model: PreTrainedModel, lora: LoraConfig | None, texts: TrainingTexts, settings: RunSettings, device: torch.device
) -> ClassifierRows:
    """Train `model` in place, and merge any adapter into it. The result has its scorer, and notes on the texts."""
    options, dtype = settings.options, model.dtype
    with shared_arguments("classifier", settings, has_backbone=True) as shared:
        args = RewardConfig(
            **shared | {"ddp_find_unused_parameters": True},
            learning_rate=options.learning_rate,
            per_device_train_batch_size=options.per_device_train_batch_size,
            weight_decay=options.weight_decay or 0.0,
            warmup_steps=WARMUP_SHARE,
            max_length=options.max_length or RewardConfig.max_length,
            activation_checkpointing=recomputes_layers(model, options.gradient_checkpointing),
            bf16=False,
            fp16=scales_loss(dtype, device),
        )
        set_length(args, options.max_steps, len(texts.corpus.train), BACKBONE_LENGTH)
        strength = 1.0 if options.strength is None else options.strength
        trainer = CardRewardTrainer(model, args, texts, strength=strength, peft_config=lora)
        with learning_precision(trainer.model, dtype, device):
            trained = run(trainer, options.max_batch_tokens)
    assert isinstance(trainer.rows, ClassifierRows)
    whole = trained.merge_and_unload() if isinstance(trained, PeftModel) else trained
    for weight in whole.parameters():
        weight.data, weight.grad = weight.data.to(dtype), None
    trainer.rows.scorer.model = whole.eval().requires_grad_(False)
    return trainer.rows
