"""What `CardRewardTrainer` needs to know about the model that it is given, beside what TRL sets up."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from peft import PeftConfig, PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments
from trl import RewardConfig

from card_hf.checkpoints.model_files import write_record
from card_hf.corpus.corpus import Corpus
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.card_scorer import HUB_OPTIONS
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.input_format import InputFormat
from card_hf.scoring.vocabulary import load_tokenizer
from card_hf.training.texts import first_row
from card_hf.vae.configuration import CardVAEConfig

TOKENISED = ("chosen_ids", "rejected_ids", "chosen_input_ids")


def card_model_or_name(model: Any, args: TrainingArguments | None) -> Any:
    """A CARD model is loaded here, and any other by TRL."""
    if isinstance(model, nn.Module):
        kind = getattr(getattr(model, "config", None), "model_type", None)
    else:
        model = os.fspath(model)
        with loading(model):
            kind = PreTrainedConfig.get_config_dict(model, **_hub_options(args))[0].get("model_type")
            if kind == CardConfig.model_type:
                return CardRewardModel.from_pretrained(model, **getattr(args, "model_init_kwargs", None) or {})
    if kind == CardVAEConfig.model_type:
        raise InputError("A CardVAE has no reward to train. Pass its to_reward_model().")
    return model


def default_arguments(model: Any) -> RewardConfig:
    return RewardConfig(f"{Path(_name_of(model)).name}-Reward")


def tokenizer_of(model: Any, args: RewardConfig) -> PreTrainedTokenizerBase:
    if not (name := _name_of(model)):
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Pass it as processing_class.")
    with loading(name):
        return load_tokenizer(name, trust_remote_code=args.trust_remote_code, **_hub_options(args))


def suits_trl(dataset: Any, tokenizer: PreTrainedTokenizerBase, args: RewardConfig) -> bool:
    """Whether `RewardTrainer` can read these rows by itself."""
    row = first_row(dataset)
    if dataset is None or not row.keys().isdisjoint(TOKENISED):
        return True
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset) or not {"chosen", "rejected"} <= row.keys():
        return False
    if isinstance(row["chosen"], str):
        return bool(args.eos_token or tokenizer.eos_token)
    has_template = bool(args.chat_template_path or tokenizer.chat_template)
    return has_template and type(row.get("prompt", row["chosen"])) is list


def with_head(peft_config: PeftConfig | None) -> PeftConfig | None:
    """Without its task, PEFT would neither train nor save the new head."""
    if peft_config is not None and peft_config.task_type is None:
        peft_config = copy.copy(peft_config)
        peft_config.task_type = "SEQ_CLS"
    return peft_config


@contextmanager
def quietly(*, is_on: bool) -> Iterator[None]:
    """Without the progress bars of `datasets`."""
    hides = is_on and not datasets.are_progress_bars_disabled()
    if hides:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            datasets.enable_progress_bars()


def scorer_for(model: Any, tokenizer: PreTrainedTokenizerBase, corpus: Corpus) -> ClassifierScorer:
    """It reads texts as `RewardTrainer` does: strings joined and ended, and message lists through the template."""
    as_chat = not isinstance(corpus.examples[0].response, str)
    # The plain template is saved with the model only if it learnt from it.
    reader = complete_tokenizer(tokenizer) if as_chat else copy.deepcopy(tokenizer)
    has_template = tokenizer.chat_template is not None
    reading = InputFormat(as_chat=as_chat, text_pair=False, has_template=has_template)
    return ClassifierScorer(model.get_base_model() if isinstance(model, PeftModel) else model, reader, reading)


def save_record(folder: Path, scorer: ClassifierScorer, settings: Mapping[str, Any]) -> None:
    """So that `load_scorer` reads texts as the trainer did, and `debias` holds the biases that it removed."""
    folder.mkdir(parents=True, exist_ok=True)
    scorer.format.save(folder)
    write_record(folder, settings)


def _name_of(model: Any) -> str:
    return model if isinstance(model, str) else model.config.name_or_path or getattr(model.config, "backbone_name", "")


def _hub_options(args: TrainingArguments | None) -> dict[str, Any]:
    given = getattr(args, "model_init_kwargs", None) or {}
    return {name: given[name] for name in HUB_OPTIONS if name in given}
