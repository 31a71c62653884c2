"""LoRA inside the backbone, in a form that a config can store."""

import copy
import json
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel


def lora_settings(config: LoraConfig) -> dict[str, Any]:
    """`config` as JSON values. The adapter sits in a bare backbone, so it has no task and saves no heads."""
    settings: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=sorted))
    return settings | {"task_type": None, "modules_to_save": None}


def inject_lora(backbone: PreTrainedModel, settings: dict[str, Any]) -> None:
    inject_adapter_in_model(LoraConfig.from_peft_type(**settings), backbone)
    # PEFT gives the adapter the backbone's type, and small updates vanish in half precision.
    for parameter in adapter_parameters(backbone):
        parameter.data = parameter.data.float()


def adapter_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if ".lora_" in name]


def merged_copy(backbone: PreTrainedModel) -> PreTrainedModel:
    """A plain backbone that computes what `backbone` computes with its adapter."""
    backbone = copy.deepcopy(backbone)
    for name, module in list(backbone.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge(safe_merge=True)
            backbone.set_submodule(name, module.get_base_layer())
    del backbone.peft_config
    return backbone
