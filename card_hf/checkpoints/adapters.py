"""Put a PEFT adapter on its base."""

import copy
import os

from peft import PeftModel
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.checkpoint import ADAPTER_PREFIX, Checkpoint
from card_hf.checkpoints.families import Family
from card_hf.checkpoints.own_code import WAY_ROUND
from card_hf.checkpoints.weights import NO_PART_OF_A_REWARD, is_offloaded, is_quantized
from card_hf.errors import InputError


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
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    # A trainer sets this on the model, and an adapter does not save it.
    if tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if family.head_name is not None:
        model.config.update(
            {name: value for name, value in checkpoint.config.items() if not hasattr(model.config, name)}
        )

    # For a classifier's task PEFT demands a head in the adapter, even of one that uses its base's.
    whole = [f".{name}" for name in checkpoint.tensors.keys() & model.state_dict().keys()]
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
