"""Load another's model with all of its weights, and refuse it if one would be random or go unused."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, PreTrainedModel, logging
from transformers.modeling_layers import GenericForSequenceClassification

from card_hf.checkpoints.checkpoint import Checkpoint, read_tensors
from card_hf.checkpoints.families import Family
from card_hf.checkpoints.own_code import WAY_ROUND, has_own_code, restore_buffers
from card_hf.errors import InputError

HEAD_WEIGHTS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
# What predicts tokens, a pooler that the class does not have, and masks that older versions saved.
NO_PART_OF_A_REWARD = re.compile(
    r"^(lm_head|embed_out|output|cls|lm_predictions|mtp|vocab_(transform|layer_norm|projector))\.|^\w+\.pooler\.dense\.|"
    r"(attn|attention)\.(masked_)?bias$|\.(position_ids|inv_freq)$"
)


def load_model(
    checkpoint: Checkpoint, family: Family, *, has_label: bool, dequantize: bool, **options: Any
) -> PreTrainedModel:
    """Of an adapter, its base with a head of the right size. `options` are for `from_pretrained`."""
    in_adapter = checkpoint.tensors() if checkpoint.adapter else {}
    adapter_heads = [len(in_adapter[name]) for name in HEAD_WEIGHTS if name in in_adapter]
    # Where the config is silent, transformers assumes two labels. The head's shape then decides.
    assumes_one = not has_label and not {"id2label", "num_labels"} & checkpoint.base.config.keys()
    labels = adapter_heads or ([1] if family.head_name or assumes_one else [])
    model, found = _load(checkpoint.base, family, **options, **({"num_labels": labels[0]} if labels else {}))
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


def _load(base: Checkpoint, family: Family, **options: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
    """With what transformers found amiss, which the caller reports itself."""
    with without_load_report():
        kind = _class_for(base, family, options["trust_remote_code"])
        loaded: tuple[PreTrainedModel, dict[str, Any]] = kind.from_pretrained(
            base.model_id, revision=base.revision, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    return loaded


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
