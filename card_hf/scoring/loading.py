"""From whatever the user names as a model to a scorer."""

import os
from typing import TypeAlias

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.scoring.card_scorer import CardScorer, default_device
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.scorer import BaseScorer, FunctionScorer, Scorer, ScoringFunction

ModelSource: TypeAlias = str | os.PathLike[str] | Scorer | ScoringFunction


def load_scorer(
    model: ModelSource,
    *,
    dtype: str = "float32",
    device: torch.device | str | None = None,
    text_pair: bool | None = None,
    trust_remote_code: bool = False,
) -> BaseScorer:
    """A `Scorer` for the id or folder of a reward model, a function of prompts and responses, or another `Scorer`."""
    if isinstance(model, BaseScorer):
        return model
    if isinstance(model, nn.Module):
        raise InputError(
            f"{type(model).__name__} has no tokenizer. Pass its folder, or a function of prompts and responses."
        )
    if callable(model):
        return FunctionScorer(model)
    if isinstance(model, Scorer):
        return FunctionScorer(model.score)
    with loading(model):
        config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
        if config.model_type != CardConfig.model_type:
            if config.num_labels != 1:
                raise InputError(f"a reward model has a head with one label, but its config has {config.num_labels}.")
            classifier, found = AutoModelForSequenceClassification.from_pretrained(
                model, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
            )
            if found["missing_keys"]:
                raise InputError(
                    f"it lacks weights, such as {min(found['missing_keys'])}, so its scores would be random."
                )
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
            return ClassifierScorer(classifier.to(device or default_device()), tokenizer, text_pair)
    return CardScorer.from_pretrained(model, dtype=dtype, device=device)
