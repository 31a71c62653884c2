"""The model that `debias` is to change."""

import copy
import os
from typing import Any

import torch
from accelerate import PartialState

from card_hf.debiasing.checkpoint import SourceFiles
from card_hf.errors import InputError, loading
from card_hf.scoring.checkpoint import is_offloaded
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.model_scorer import ModelScorer


def load_source(model: ModelSource, device: torch.device, **options: Any) -> tuple[ModelScorer, SourceFiles | None]:
    """With its files, if it is another's model and has any. `options` are for `load_scorer`."""
    if options.get("device_map") is not None and PartialState().num_processes > 1:
        raise InputError("device_map spreads one process over the devices. Run it without accelerate launch.")
    source = load_scorer(model, device=device, **options)
    if not isinstance(source, ModelScorer):
        raise InputError("debias needs a model's weights. Pass its id or folder.")
    if is_offloaded(source.model):
        raise InputError("debias cannot change weights that device_map has offloaded. Use more devices, or bfloat16.")
    if not isinstance(model, str | os.PathLike):
        # The caller's own must stay as it is.
        source = copy.copy(source)
        source.model = copy.deepcopy(source.model)
    elif isinstance(source, ClassifierScorer):
        with loading(model):
            files = SourceFiles(model, options.get("revision"))
        if files.is_adapter:
            # The merged weights are the source from here on, in the type that they will be saved in.
            files.round(dict(source.model.named_parameters()))
        return source, files
    return source, None
