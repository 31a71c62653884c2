"""The pretrained parts that only training needs. They are loaded and checked before the backbone reads any text."""

import re

import torch
from peft import LoraConfig
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from card_hf.commands.train.settings import TrainOptions
from card_hf.errors import InputError, loading
from card_hf.model.backbones import layers_of
from card_hf.training.stages import RunSettings

ALL_LINEAR = "all-linear"


def load_decoder(run: RunSettings, dtype: torch.dtype) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase | None]:
    if not run.method.decodes_tokens:
        return None, None
    with loading(run.options.decoder):
        language_model = AutoModelForCausalLM.from_pretrained(run.options.decoder, dtype=dtype)
        return language_model, AutoTokenizer.from_pretrained(run.options.decoder)


def lora_config(options: TrainOptions, backbone: PreTrainedModel) -> LoraConfig | None:
    """For plain layers alone. A mixture's experts and router are bare weights, which are left as they are."""
    if not options.use_peft:
        return None
    every = [name for name, module in backbone.named_modules() if isinstance(module, nn.Linear | Conv1D | nn.Embedding)]
    targets = options.lora_target_modules or [ALL_LINEAR]
    for target in (target for target in targets if target != ALL_LINEAR):
        if not any(f".{name}".endswith(f".{target}") for name in every):
            raise InputError(f"lora_target_modules names {target!r}, but the backbone has no such linear layer.")
    layers = options.tune_layers
    has_experts = any("experts" in name for name, _ in backbone.named_parameters())
    if layers is None and not has_experts:
        return LoraConfig(
            r=options.lora_r,
            lora_alpha=options.lora_alpha,
            target_modules=ALL_LINEAR if ALL_LINEAR in targets else targets,
        )
    inside = {module for part in tuned_parts(backbone, layers) for module in part.modules()}
    names = [
        name
        for name, module in backbone.named_modules()
        if name in every and module in inside and any(_is_target(name, module, target) for target in targets)
    ]
    # As a pattern, since PEFT rewrites lists of names for a mixture of experts.
    return LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules="|".join(map(re.escape, names)))


def tuned_parts(backbone: PreTrainedModel, layers: int | None) -> list[nn.Module]:
    """The whole backbone, or its last `layers` layers."""
    blocks = layers_of(backbone)
    if layers is not None and layers > len(blocks):
        raise InputError(f"tune_layers is {layers}, but {len(blocks)} layers were found in the backbone.")
    return [backbone] if layers is None else blocks[-layers:]


def _is_target(name: str, module: nn.Module, target: str) -> bool:
    return not isinstance(module, nn.Embedding) if target == ALL_LINEAR else f".{name}".endswith(f".{target}")
