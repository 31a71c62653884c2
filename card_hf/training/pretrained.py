"""The pretrained parts that only training needs. They are loaded and checked before the backbone reads any text."""

import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from card_hf.errors import InputError, loading
from card_hf.options.stages import RunSettings
from card_hf.options.train import TrainOptions

ALL_LINEAR = "all-linear"


def load_decoder(run: RunSettings, dtype: torch.dtype) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    if not run.method.decodes_tokens:
        return None, None
    with loading(run.options.decoder):
        language_model = AutoModelForCausalLM.from_pretrained(run.options.decoder, dtype=dtype)
        return language_model, AutoTokenizer.from_pretrained(run.options.decoder)


def lora_config(options: TrainOptions, backbone: nn.Module) -> LoraConfig | None:
    if not options.use_peft:
        return None
    targets = options.lora_target_modules or [ALL_LINEAR]
    if targets == [ALL_LINEAR]:
        return LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=ALL_LINEAR)
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name, _ in backbone.named_modules()):
            raise InputError(f"lora_target_modules names {target!r}, but the backbone has no such module.")
    return LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=targets)
