"""Load the pretrained parts of a run onto its device."""

from dataclasses import dataclass

import torch
from peft import LoraConfig
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
)

from card_hf.errors import InputError, loading
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.tokens import complete_tokenizer
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Pretrained:
    reader: CardRewardModel  # an untrained vanilla model, which knows how to read the backbone
    tokenizer: PreTrainedTokenizerBase
    lora: LoraConfig | None = None
    language_model: PreTrainedModel | None = None
    language_model_tokenizer: PreTrainedTokenizerBase | None = None


def join_processes(options: TrainOptions) -> torch.device:
    """Set up this process as the trainers will, under `accelerate launch` or alone, and return its device."""
    device: torch.device = TrainingArguments(use_cpu=options.use_cpu, report_to="none").device
    return device


def load_pretrained(options: TrainOptions, device: torch.device) -> Pretrained:
    method = METHODS[options.method]
    backbone_id = str(options.backbone or method.backbone)
    with loading(backbone_id):
        backbone = AutoModel.from_pretrained(backbone_id, dtype=options.dtype, trust_remote_code=False)
        tokenizer = complete_tokenizer(AutoTokenizer.from_pretrained(backbone_id, trust_remote_code=False))
        layers = {name: value for name, value in method.config.items() if name == "feature_layers"}
        reader = CardRewardModel.from_backbone(
            backbone.to(device), tokenizer, max_length=options.max_length, encoder_type="identity", **layers
        )
    lora = _lora_config(options, reader.require_backbone()) if options.use_peft else None
    language_model = language_model_tokenizer = None
    if method.decodes_tokens:
        with loading(options.decoder):
            language_model = AutoModelForCausalLM.from_pretrained(options.decoder, dtype=options.dtype)
            language_model_tokenizer = AutoTokenizer.from_pretrained(options.decoder)
    return Pretrained(reader.to(device), tokenizer, lora, language_model, language_model_tokenizer)


def _lora_config(options: TrainOptions, backbone: PreTrainedModel) -> LoraConfig:
    targets = options.lora_target_modules or [ALL_LINEAR]
    if targets == [ALL_LINEAR]:
        return LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=ALL_LINEAR)
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name, _ in backbone.named_modules()):
            raise InputError(f"lora_target_modules names {target!r}, but the backbone has no such module.")
    return LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=targets)
