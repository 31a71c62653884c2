"""Build any Hugging Face text backbone, and find out how it has to be read."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import deepspeed

from .configuration_card import DEFAULT_WINDOW_SIZE

# `tokenizer.model_max_length` is about 1e30 when it is unknown.
LARGEST_REAL_WINDOW = 10**8


@contextmanager
def loading_whole() -> Iterator[None]:
    """Once there are `TrainingArguments`, ZeRO-3 and FSDP have transformers load any model in parts, to be trained."""
    if own := os.environ.get(flag := "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ[flag] = "false"
    try:
        with patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None, create=True):
            yield
    finally:
        os.environ.update({flag: own} if own else {})


def without_pooler(backbone: PreTrainedModel) -> PreTrainedModel:
    """Drop a BERT-style pooler: nothing reads it, and unused parameters crash DDP."""
    if "add_pooling_layer" in inspect.signature(type(backbone).__init__).parameters:
        backbone.pooler = None
    return backbone


def blocks_of(model: PreTrainedModel) -> set[str]:
    """The classes that FSDP shards one by one.

    Accelerate shards the input embeddings by themselves, and fails if a block around them, such as BertEmbeddings, is
    sharded too.
    """
    embeddings = model.get_input_embeddings()
    around = {type(module).__name__ for module in model.modules() if embeddings in module.children()}
    return set(getattr(model, "_no_split_modules", None) or ()) - around


def layers_of(backbone: PreTrainedModel) -> list[torch.nn.Module]:
    stacks, blocks = (each for each in backbone.modules() if isinstance(each, torch.nn.ModuleList)), blocks_of(backbone)
    return [layer for stack in stacks for layer in stack if type(layer).__name__ in blocks]


def read(backbone: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor, layers: list[int] | bool = True) -> Any:
    """The backbone's output, whose `hidden_states` are the embeddings and every layer's, `[batch, tokens, hidden]`.

    Given the indices of `layers`, most backbones keep only those, and give None for the others.
    """
    stack = backbone.get_encoder() if backbone.config.is_encoder_decoder else backbone
    no_cache = {"use_cache": False} if getattr(stack.config.get_text_config(), "use_cache", False) else {}
    return stack(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=layers, **no_cache)


def describe_backbone(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The `CardConfig` fields that follow from a backbone and its tokenizer."""
    prefix, suffix = boundary_tokens(tokenizer)
    causal, depth = _probe(backbone, tokenizer)
    padding = [] if tokenizer.pad_token_id is None else [tokenizer.pad_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return {
        "text_config": backbone.config,
        "backbone_name": backbone.name_or_path or None,
        # A middle layer keeps wording and style that the last one has abstracted away.
        "feature_layers": sorted({(depth + 1) // 2, depth}),
        # In a causal model only the last token has seen the whole text.
        "pooling": "last" if causal else "mean",
        "window_size": window_size(backbone, tokenizer),
        "prefix_token_ids": prefix,
        "suffix_token_ids": suffix or end,
        "leading_token_ids": sorted({*prefix, *padding}),
        "trailing_token_ids": sorted({*suffix, *end, *padding}),
        "padding_token_id": (padding or end or [0])[0],
    }


def boundary_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer adds before and after a text."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids = encoding["input_ids"]
    text = [position for position, added in enumerate(encoding["special_tokens_mask"]) if not added]
    return ids[: text[0]], ids[text[-1] + 1 :]


@torch.no_grad()
def _probe(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[bool, int]:
    """Whether the backbone is causal, and its depth. Configs do not say either in one way, so run it."""
    special = set(tokenizer.all_special_ids)
    first, second = [token for token in range(len(special) + 2) if token not in special][:2]
    input_ids = torch.tensor([[first, first], [first, second]], device=backbone.device)
    states = read(backbone.eval(), input_ids, torch.ones_like(input_ids)).hidden_states
    last = states[-1].float()
    change = (last[0] - last[1]).norm(dim=-1)
    return bool(change[0] <= 1e-4 * change[1]), len(states) - 1


def window_size(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    limits = [tokenizer.model_max_length]
    if positions := getattr(backbone.config.get_text_config(), "max_position_embeddings", None):
        # RoBERTa and its kin count positions from one past the padding index.
        limits.append(positions - 1 - getattr(getattr(backbone, "embeddings", None), "padding_idx", -1))
    return min((limit for limit in limits if 0 < limit < LARGEST_REAL_WINDOW), default=DEFAULT_WINDOW_SIZE)
