"""From another's checkpoint to its model and tokenizer."""

import copy
import os
from typing import Any

from peft import PeftModel
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.checkpoint import ADAPTER_PREFIX, Checkpoint
from card_hf.checkpoints.families import Family, family_of
from card_hf.checkpoints.own_code import WAY_ROUND
from card_hf.checkpoints.weights import NO_PART_OF_A_REWARD, is_offloaded, is_quantized, load_model
from card_hf.errors import InputError


def load_checkpoint(
    checkpoint: Checkpoint, *, trust_remote_code: bool, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Family]:
    """A whole model, or an adapter on its base. `options` are for `load_model`."""
    family, owner = family_of(checkpoint), checkpoint.tokenizer_owner
    model = load_model(checkpoint, family, trust_remote_code=trust_remote_code, **options)
    tokenizer = load_tokenizer(owner.model_id, revision=owner.revision, trust_remote_code=trust_remote_code)
    return with_adapter(model, tokenizer, checkpoint, family) if checkpoint.adapter else model, tokenizer, family


def load_tokenizer(model_id: object, **options: object) -> PreTrainedTokenizerBase:
    """Without its files transformers builds an empty tokenizer, under which every text gets some score."""
    lacking = "it lacks its tokenizer's files, such as tokenizer.json, or they are damaged."
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(model_id, **options)
    except Exception as error:
        # `tokenizers` raises a bare Exception.
        if isinstance(error, OSError) or "trust_remote_code" in str(error):
            raise
        raise InputError(f"{lacking} {error}") from error
    if len(set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(tokenizer.all_special_tokens)) < 3:
        raise InputError(lacking)
    return tokenizer


def with_adapter(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint, family: Family
) -> PreTrainedModel:
    """The adapter is merged in. Quantised weights would round it away, so it stays beside those."""
    config = copy.deepcopy(checkpoint.adapter)
    assert config is not None
    if config.is_prompt_learning:
        raise InputError(f"its adapter learns a prompt, and changes no weights. {WAY_ROUND}")
    if is_offloaded(model):
        raise InputError("device_map has offloaded a part of it, into which its adapter cannot be merged.")
    _resize_embeddings(model, tokenizer, stored := checkpoint.tensors())
    # A trainer sets this on the model, and an adapter does not save it.
    if tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if family.head_name is not None:
        model.config.update(
            {name: value for name, value in checkpoint.config.items() if not hasattr(model.config, name)}
        )

    # For a classifier's task PEFT demands a head in the adapter, even of one that uses its base's.
    whole = [f".{name}" for name in stored.keys() & model.state_dict().keys()]
    modules = {*(config.modules_to_save or ()), "score", "classifier"}
    config.modules_to_save = [module for module in sorted(modules) if any(f"{module}." in name for name in whole)]
    config.task_type, config.inference_mode = None, True

    adapted = PeftModel(model, config)
    found = adapted.load_adapter(os.fspath(checkpoint.model_id), "default", revision=checkpoint.revision)
    unused = {name.removeprefix(ADAPTER_PREFIX) for name in found.unexpected_keys} - {f"{family.head_name}.weight"}
    if misplaced := [name for name in unused if not NO_PART_OF_A_REWARD.search(name)]:
        raise InputError(f"its adapter holds {min(misplaced)}, which has no place in a {type(model).__name__}.")
    if found.missing_keys:
        raise InputError(f"its adapter lacks weights, such as {min(found.missing_keys).removeprefix(ADAPTER_PREFIX)}.")
    return adapted.get_base_model() if is_quantized(model) else adapted.merge_and_unload()


def _resize_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stored: dict[str, Tensor]) -> None:
    """To the size that the adapter was trained with. TRL's `chat_template_path` can shrink a padded vocabulary."""
    embeddings = model.get_input_embeddings()
    prefix = next(f"{name}." for name, module in model.named_modules() if module is embeddings)
    sizes = [len(tensor) for name, tensor in stored.items() if name.startswith(prefix) and name.endswith(".weight")]
    size = sizes[0] if sizes else max(len(tokenizer), embeddings.num_embeddings)
    if size != embeddings.num_embeddings:
        model.resize_token_embeddings(size)
