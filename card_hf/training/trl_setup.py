"""The model and the tokenizer as `RewardTrainer` would set them up. We need both first, to tokenise the edits."""

import copy
import os
from pathlib import Path
from typing import Any

import datasets
from peft import PeftConfig
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedTokenizerBase, set_seed
from trl import RewardConfig, clone_chat_template
from trl.trainer.utils import create_model_from_path

from card_hf.checkpoints.loading import without_load_report
from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.scoring.card_scorer import HUB_OPTIONS
from card_hf.scoring.training_format import trl_reads_alike
from card_hf.training.rows import first_row
from card_hf.training.texts import name_of_model, tokenizer_for
from card_hf.vae.configuration import CardVAEConfig


def is_tokenised(dataset: Any) -> bool:
    return not first_row(dataset).keys().isdisjoint(("chosen_ids", "rejected_ids", "chosen_input_ids"))


def is_stage_two(model: Any, args: Any, dataset: Any) -> bool:
    """Whether this is a CARD model, with rows from which z_c can be had."""
    if isinstance(model, str | os.PathLike):
        with loading(model):
            kind = PreTrainedConfig.get_config_dict(model, **_hub_options(args))[0].get("model_type")
    else:
        kind = getattr(getattr(model, "config", None), "model_type", None)
    if kind == CardVAEConfig.model_type:
        raise InputError("A CardVAE has no reward to train. Pass its to_reward_model().")
    return kind == CardConfig.model_type and not is_tokenised(dataset)


def suits_trl(dataset: Any, tokenizer: PreTrainedTokenizerBase, args: RewardConfig) -> bool:
    """Whether `RewardTrainer` can read these rows by itself."""
    row = first_row(dataset)
    if dataset is None or is_tokenised(dataset):
        return True
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset) or not {"chosen", "rejected"} <= row.keys():
        return False
    if isinstance(row["chosen"], str):
        return bool(args.eos_token or tokenizer.eos_token) and isinstance(row.get("prompt", ""), str)
    has_template = bool(args.chat_template_path or tokenizer.chat_template)
    # The template that `args` name is not set up yet.
    return has_template and trl_reads_alike(dataset, None if args.chat_template_path else tokenizer)


def default_arguments(model: Any) -> RewardConfig:
    return RewardConfig(f"{Path(name_of_model(model)).name}-Reward")


def tokenizer_of(model: Any, args: RewardConfig) -> PreTrainedTokenizerBase:
    return tokenizer_for(model, trust_remote_code=args.trust_remote_code, **_hub_options(args))


def load_classifier(model: str | nn.Module, args: RewardConfig, quantization_config: Any) -> Any:
    if isinstance(model, nn.Module):
        return model
    options = {"trust_remote_code": args.trust_remote_code, "dtype": "float32", **(args.model_init_kwargs or {})}
    options |= {"quantization_config": quantization_config} if quantization_config else {}
    options |= {"device_map": None} if args.world_size > 1 else {}
    # The seed decides the new head.
    set_seed(args.seed)
    with loading(model), without_load_report():
        return create_model_from_path(model, AutoModelForSequenceClassification, **options | {"num_labels": 1})


def as_trl_sets_up(tokenizer: PreTrainedTokenizerBase, model: Any, args: RewardConfig) -> PreTrainedTokenizerBase:
    """A copy with the end token and the chat template that `args` ask for."""
    tokenizer = copy.deepcopy(tokenizer)
    if args.eos_token is not None:
        tokenizer.eos_token = args.eos_token
    if (path := args.chat_template_path) and os.path.isfile(path):
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    elif path:
        _, tokenizer, _ = clone_chat_template(model, tokenizer, path)
    return tokenizer


def with_head(peft_config: PeftConfig | None) -> PeftConfig | None:
    """Without its task, PEFT would neither train nor save the new head."""
    if peft_config is not None and peft_config.task_type is None:
        peft_config = copy.copy(peft_config)
        peft_config.task_type = "SEQ_CLS"
    return peft_config


def _hub_options(args: Any) -> dict[str, Any]:
    given = getattr(args, "model_init_kwargs", None) or {}
    return {name: given[name] for name in HUB_OPTIONS if name in given}
