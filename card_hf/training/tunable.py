"""Which weights of a backbone learn, as `--tune`, `--tune_layers` and the LoRA flags say."""

import re

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from card_hf.errors import InputError
from card_hf.model.backbones import layers_of
from card_hf.training.options import TrainingOptions

ALL_LINEAR = "all-linear"


def tuned_modules(model: PreTrainedModel, options: TrainingOptions) -> dict[str, nn.Module]:
    """By their names in `model`: the modules of its backbone that learn whole, or else those that get LoRA.

    LoRA is for plain layers alone. A mixture's experts and router are bare weights, which it leaves as they are.
    """
    backbone, layers, blocks = model.base_model, options.tune_layers, layers_of(model.base_model)
    if layers is not None and layers > len(blocks):
        raise InputError(f"tune_layers is {layers}, but {len(blocks)} layers were found in the backbone.")
    inside = {module for part in ([backbone] if layers is None else blocks[-layers:]) for module in part.modules()}
    named = {name: module for name, module in model.named_modules() if module in inside}
    if options.tune == "full":
        return named
    found: dict[str, nn.Module] = {}
    for target in options.lora_target_modules or [ALL_LINEAR]:
        kinds = (nn.Linear, Conv1D) if target == ALL_LINEAR else (nn.Linear, Conv1D, nn.Embedding)
        own = {name: module for name, module in named.items() if isinstance(module, kinds)}
        own = {
            name: module for name, module in own.items() if target == ALL_LINEAR or f".{name}".endswith(f".{target}")
        }
        if not own:
            raise InputError(f"lora_target_modules names {target!r}, but the backbone has no such linear layer.")
        found |= own
    return found


def let_learn(model: PreTrainedModel, options: TrainingOptions) -> LoraConfig | None:
    """Unfreeze the parts of the backbone that learn whole and no others, or give the LoRA that is to learn for them."""
    modules = tuned_modules(model, options)
    model.base_model.requires_grad_(False)
    if options.tune == "full":
        for module in modules.values():
            module.requires_grad_()
        return None
    # As a pattern, since PEFT rewrites lists of names for a mixture of experts.
    pattern, is_transposed = "|".join(map(re.escape, modules)), any(type(each) is Conv1D for each in modules.values())
    return LoraConfig(
        r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=pattern, fan_in_fan_out=is_transposed
    )
