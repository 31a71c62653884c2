"""Load the pretrained parts of a run onto its device."""

from dataclasses import dataclass

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
)

from card_hf.errors import loading
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.tokens import complete_tokenizer
from card_hf.training.methods import METHODS
from card_hf.training.options import TrainOptions


@dataclass(frozen=True)
class Pretrained:
    reader: CardRewardModel  # an untrained vanilla model, which knows how to read the backbone
    tokenizer: PreTrainedTokenizerBase
    language_model: PreTrainedModel | None
    language_model_tokenizer: PreTrainedTokenizerBase | None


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
    if not method.decodes_tokens:
        return Pretrained(reader.to(device), tokenizer, None, None)
    with loading(options.decoder):
        language_model = AutoModelForCausalLM.from_pretrained(options.decoder, dtype=options.dtype)
        return Pretrained(reader.to(device), tokenizer, language_model, AutoTokenizer.from_pretrained(options.decoder))
