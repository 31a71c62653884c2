"""Load another's reward model, or an adapter with its base, and refuse one whose head would be random."""

import os
from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    logging,
)
from transformers.utils import cached_file

from card_hf.errors import InputError
from card_hf.scoring.vocabulary import load_tokenizer

ModelId = str | os.PathLike[str]


def find_file(model_id: ModelId, name: str, revision: str | None) -> str | None:
    """Where a folder or a repository has this file on disk, if it has it."""
    path: str | None = cached_file(model_id, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return path


def load_classifier(
    model_id: ModelId, *, has_label: bool, revision: str | None, trust_remote_code: bool, **placement: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    hub = {"revision": revision, "trust_remote_code": trust_remote_code}
    config = PreTrainedConfig.get_config_dict(model_id, revision=revision)[0]
    # Where the config is silent, transformers assumes two labels. The head's shape then decides.
    labels = {} if has_label or {"id2label", "num_labels"} & config.keys() else {"num_labels": 1}
    model, missing, mismatched = _load(model_id, **placement | hub | labels)
    if mismatched:
        name, saved, _ = min(mismatched)
        if labels:
            raise InputError(f"its head has {saved[0]} labels. Name the reward's with label, such as LABEL_1.")
        raise InputError(f"its weights do not fit its config: {name} has the shape {tuple(saved)}.")
    if not has_label and model.config.num_labels != 1 and "auto_map" not in config and not missing:
        raise InputError(
            f"a reward model has a head with one label, but its config has {model.config.num_labels}. Name the "
            f"reward's with label: {', '.join(map(str, model.config.id2label.values()))}."
        )
    _require_all(missing)
    return model, load_tokenizer(model_id, **hub)


def load_adapter(
    adapter_id: ModelId, *, revision: str | None, trust_remote_code: bool, **placement: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The base with the adapter merged in."""
    adapter = PeftConfig.from_pretrained(os.fspath(adapter_id), revision=revision)
    base = {"revision": adapter.revision, "trust_remote_code": trust_remote_code}
    if find_file(adapter_id, "tokenizer_config.json", revision):
        tokenizer = load_tokenizer(adapter_id, **base | {"revision": revision})
    else:
        tokenizer = load_tokenizer(adapter.base_model_name_or_path, **base)
    saved = load_peft_weights(os.fspath(adapter_id), device="cpu", revision=revision)
    saved = {name.removeprefix("base_model.model."): tensor for name, tensor in saved.items()}
    heads = [
        saved[name] for name in ("score.weight", "classifier.weight", "classifier.out_proj.weight") if name in saved
    ]
    labels = {"num_labels": len(heads[0])} if heads else {}
    model, missing, mismatched = _load(adapter.base_model_name_or_path, **placement | base | labels)
    if is_offloaded(model):
        raise InputError("device_map has offloaded a part of it, into which its adapter cannot be merged.")
    _require_all({*missing, *(name for name, *_ in mismatched)} - saved.keys())

    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    # A trainer sets this on the model, and an adapter does not save it.
    if tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return PeftModel.from_pretrained(model, adapter_id, revision=revision).merge_and_unload(), tokenizer


def is_offloaded(model: PreTrainedModel) -> bool:
    """Whether a device map keeps some weights on the CPU or on disk until their layer runs."""
    return any(weight.is_meta for weight in model.parameters())


def _load(model_id: ModelId, **options: Any) -> tuple[PreTrainedModel, set[str], set[Any]]:
    """With the weights that are missing and those of another shape, which the callers report themselves."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, found = AutoModelForSequenceClassification.from_pretrained(
            model_id, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        logging.set_verbosity(verbosity)
    return model, set(found["missing_keys"]), set(found["mismatched_keys"])


def _require_all(missing: set[str]) -> None:
    if missing:
        raise InputError(f"it lacks weights, such as {min(missing)}, so its scores would be random.")
