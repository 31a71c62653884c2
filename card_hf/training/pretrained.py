"""The pretrained parts that only training needs. They are loaded and checked before the backbone reads any text."""

import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from card_hf.errors import InputError, loading
from card_hf.options.stages import FeatureSettings, TuningSettings

ALL_LINEAR = "all-linear"


def load_decoder(
    settings: FeatureSettings, dtype: torch.dtype
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    if settings.decoder is None:
        return None, None
    with loading(settings.decoder):
        language_model = AutoModelForCausalLM.from_pretrained(settings.decoder, dtype=dtype)
        return language_model, AutoTokenizer.from_pretrained(settings.decoder)


def lora_config(settings: TuningSettings | None, backbone: nn.Module) -> LoraConfig | None:
    if settings is None or not settings.uses_lora:
        return None
    targets = list(settings.lora_targets) or [ALL_LINEAR]
    if targets == [ALL_LINEAR]:
        return LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=ALL_LINEAR)
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name, _ in backbone.named_modules()):
            raise InputError(f"lora_target_modules names {target!r}, but the backbone has no such module.")
    return LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
