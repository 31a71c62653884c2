"""The model that `debias` is to change."""

import copy
import os
from contextlib import suppress
from typing import Any

import torch
from accelerate import PartialState
from huggingface_hub.errors import HFValidationError

from card_hf.checkpoints.weights import is_offloaded, is_quantized
from card_hf.debiasing.checkpoint import SourceFiles
from card_hf.errors import InputError, loading
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.loading import ModelSource, load_scorer
from card_hf.scoring.model_scorer import ModelScorer


def load_source(
    model: ModelSource, device: torch.device, max_batch_tokens: int | None = None, **options: Any
) -> tuple[ModelScorer, SourceFiles | None]:
    """With its files, if it is another's model and has any. `options` are for `load_scorer`."""
    if options.get("device_map") is not None and PartialState().num_processes > 1:
        raise InputError("device_map spreads one process over the devices. Run it without accelerate launch.")
    source = load_scorer(model, device=device, dequantize=True, **options)
    if not isinstance(source, ModelScorer):
        raise InputError("debias needs a model's weights. Pass its id or folder.")
    if is_offloaded(source.model):
        raise InputError("debias cannot change weights that device_map has offloaded. Use more devices, or bfloat16.")
    if isinstance(model, str | os.PathLike):
        limit_batches(source.model.base_model, max_batch_tokens)
        with loading(model):
            return source, SourceFiles(source) if isinstance(source, ClassifierScorer) else None
    if is_quantized(source.model):
        raise InputError("debias cannot copy a quantised model that is already loaded. Pass its id or folder.")
    # The caller's own must stay as it is.
    source = copy.copy(source)
    source.model, source.runtime = copy.deepcopy(source.model), None
    limit_batches(source.model.base_model, max_batch_tokens)
    if isinstance(source, ClassifierScorer) and source.checkpoint is not None:
        # Its folder may be gone by now.
        with suppress(OSError, HFValidationError):
            return source, SourceFiles(source, may_differ=True)
    return source, None
