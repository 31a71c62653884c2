"""Load another's model with all of its weights, and refuse it if one would be random or go unused."""

import copy
import os
import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from peft import PeftModel
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from card_hf.checkpoints.checkpoint import ADAPTER_PREFIX, Checkpoint, read_tensors
from card_hf.checkpoints.families import WAY_ROUND, Family, family_of
from card_hf.errors import InputError
from card_hf.model.backbones import loading_whole

HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
# What predicts tokens, a pooler that the class does not have, and masks that older versions saved.
NO_PART_OF_A_REWARD = re.compile(
    r"^(lm_head|embed_out|output|cls|lm_predictions|mtp|vocab_(transform|layer_norm|projector))\.|^\w+\.pooler\.dense\.|"
    r"(attn|attention)\.(masked_)?bias$|\.(position_ids|inv_freq)$"
)
# What code raises at an interface that has changed. A damaged file of weights raises none of these.
CODE_ERRORS = (ImportError, AttributeError, TypeError, KeyError, NameError)


@loading_whole()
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


def load_model(
    checkpoint: Checkpoint, family: Family, *, has_label: bool, dequantize: bool, **options: Any
) -> PreTrainedModel:
    """Of an adapter, its base with a head of the right size. `options` are for `from_pretrained`."""
    in_adapter = checkpoint.tensors() if checkpoint.adapter else {}
    adapter_heads = [len(in_adapter[name]) for name in HEAD_WEIGHTS if name in in_adapter]
    # Where the config is silent, transformers assumes two labels. The head's shape then decides.
    assumes_one = not has_label and not {"id2label", "num_labels"} & checkpoint.base.config.keys()
    labels = adapter_heads or ([1] if family.head_name or assumes_one else [])
    options |= {"num_labels": labels[0]} if labels else {}
    options |= {"revision": checkpoint.base.revision, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with without_load_report():  # What it finds amiss is reported below.
        kind = _class_for(checkpoint.base, family, options["trust_remote_code"])
        model, found = kind.from_pretrained(checkpoint.base.model_id, **options)
    shapes = {name: tuple(saved) for name, saved, _ in found["mismatched_keys"]}
    missing, unused = {*found["missing_keys"], *shapes} - in_adapter.keys(), set(found["unexpected_keys"])
    if adapter_heads:
        # Its trainer left the same weights of the base unused.
        unused = set()
    if family.head_name and (head := _stored_head(checkpoint, family)):
        _set_head(model, head)
        missing, unused = missing - {"score.weight"}, unused - {f"{family.head_name}.{name}" for name in head}

    if misfits := sorted(missing & shapes.keys()):
        if assumes_one:
            raise InputError(
                f"its head has {shapes[misfits[0]][0]} labels. Name the reward's with label, such as LABEL_1."
            )
        raise InputError(f"its weights do not fit its config: {misfits[0]} has the shape {shapes[misfits[0]]}.")
    _require_all_used(model, missing, sorted(name for name in unused if not NO_PART_OF_A_REWARD.search(name)))
    if not has_label and model.config.num_labels != 1 and not has_own_code(model):
        raise InputError(
            f"a reward model has a head with one label, but its config has {model.config.num_labels}. Name the "
            f"reward's with label: {', '.join(map(str, model.config.id2label.values()))}."
        )
    if has_own_code(model):
        restore_buffers(model)
    if dequantize and is_quantized(model):
        _dequantize(model)
    return model


def _stored_head(checkpoint: Checkpoint, family: Family) -> dict[str, Tensor]:
    """The `weight` and any `bias` of a head that its trainer has named."""
    stored = read_tensors(family.head_file) if family.head_file else checkpoint.base.tensors() | checkpoint.tensors()
    names = {part: f"{family.head_name}.{part}" for part in ("weight", "bias")}
    if family.head_file and (others := sorted(stored.keys() - names.values())):
        raise InputError(f"{family.head_file.name} holds {others[0]}, which a plain value head lacks. {WAY_ROUND}")
    return {part: stored[name] for part, name in names.items() if name in stored and names["weight"] in stored}


def is_offloaded(model: PreTrainedModel) -> bool:
    """Whether a device map keeps some weights on the CPU or on disk until their layer runs."""
    return any(weight.is_meta for weight in model.parameters())


def is_quantized(model: PreTrainedModel) -> bool:
    return getattr(model, "hf_quantizer", None) is not None


@contextmanager
def without_load_report() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _class_for(base: Checkpoint, family: Family, trust_remote_code: bool) -> Any:
    is_mapped = family.auto_class in base.config.get("auto_map", {})
    # Without that consent transformers would take a stock class of the same model type, which has no head.
    if is_mapped and family.auto_class == "AutoModel" and not trust_remote_code:
        raise InputError("it brings its own code, which runs only with trust_remote_code.")
    if is_mapped or family.auto_class != Family.auto_class:
        return getattr(transformers, family.auto_class)
    config = AutoConfig.from_pretrained(base.model_id, revision=base.revision, trust_remote_code=trust_remote_code)
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return getattr(transformers, family.auto_class)
    if family.head_name is None or type(config) not in transformers.MODEL_MAPPING:
        raise InputError(f"neither transformers nor its own code has a classifier for {config.model_type}. {WAY_ROUND}")
    parent = transformers.MODEL_MAPPING[type(config)].__base__
    fields = {"base_model_prefix": parent.base_model_prefix, "__module__": parent.__module__}
    return type("ValueHeadModel", (GenericForSequenceClassification, parent), fields)


def _set_head(model: PreTrainedModel, head: dict[str, Tensor]) -> None:
    layer = getattr(model, "score", None)
    if not isinstance(layer, nn.Linear) or layer.weight.shape != head["weight"].shape:
        raise InputError(f"its head is not one output on a causal model's last state. {WAY_ROUND}")
    if layer.weight.is_meta:
        raise InputError("device_map has offloaded its head, into which its value head cannot be loaded.")
    like = layer.weight
    for name, stored in head.items():
        setattr(layer, name, nn.Parameter(stored.to(like, copy=True)))


def _require_all_used(model: PreTrainedModel, missing: Collection[str], unused: list[str]) -> None:
    no_place = f"holds {unused[0]}, which has no place in a {type(model).__name__}" if unused else ""
    if missing:
        instead = f" It {no_place}. {WAY_ROUND}" if unused else ""
        raise InputError(f"it lacks weights, such as {min(missing)}, so its scores would be random.{instead}")
    if unused:
        raise InputError(f"it {no_place}, so its scores would not be its trainer's. {WAY_ROUND}")


def _dequantize(model: PreTrainedModel) -> None:
    try:
        model.dequantize()
    except NotImplementedError as error:
        raise InputError("its quantised weights cannot be unpacked. Start from the model before quantising.") from error
    # transformers 5.23 keeps the step that read the packed weights, and cannot reverse it on saving.
    model._weight_conversions = None


def has_own_code(model: PreTrainedModel) -> bool:
    return type(model).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME)


@contextmanager
def blaming_own_code(runs_own_code: bool) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
        is_inside = any(TRANSFORMERS_DYNAMIC_MODULE_NAME in name for name in files)
        if not runs_own_code or not (is_inside or isinstance(error, CODE_ERRORS)):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"its own code fails under transformers {transformers.__version__} ({type(error).__name__}: {cause}). "
            f"It may need another version. {WAY_ROUND}"
        ) from error


@torch.no_grad()
def restore_buffers(model: PreTrainedModel) -> None:
    """transformers 5 leaves a buffer uninitialised if it is not saved and only a constructor computes it."""
    with init_empty_weights(include_buffers=False):
        built = dict(type(model)(model.config).named_buffers())
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in built and name not in saved:
            buffer.copy_(built[name])
