"""From whatever the user names as a model to a scorer."""

import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.card_scorer import CardScorer, default_device, default_dtype
from card_hf.scoring.checkpoint import find_file, load_adapter, load_classifier
from card_hf.scoring.classifier import ClassifierScorer
from card_hf.scoring.function_scorer import AsyncScoringFunction, FunctionScorer
from card_hf.scoring.guard import ResponseGuard
from card_hf.scoring.input_format import FORMAT_FILE, detect_format
from card_hf.scoring.remote import RETRIES, TIMEOUT, RemoteScorer, is_url, without_password
from card_hf.scoring.scorer import BaseScorer, Scorer, ScoringFunction

ModelSource: TypeAlias = str | os.PathLike[str] | Scorer | ScoringFunction | AsyncScoringFunction


def load_scorer(
    model: ModelSource,
    *,
    as_chat: bool | None = None,
    text_pair: bool | None = None,
    label: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    response_guard: str | None = None,
    timeout: float = TIMEOUT,
    retries: int = RETRIES,
    device_map: str | dict[str, Any] | None = None,
) -> BaseScorer:
    """A `Scorer`, which is also a reward function for TRL. Its `describe()` says how it reads a text.

    Args:
        model: The id or folder of a CARD model, of any sequence classifier or of a LoRA adapter; the URL of
            `card-hf serve`; a function from a list of prompts and a list of responses to their rewards, which may be
            async; or another `Scorer`.
        as_chat: Send plain strings through the chat template. Default: if the model has one of its own.
        text_pair: Give prompt and response as two texts. Default: for models known to be trained so.
        label: For a classifier with several labels, the one whose log-odds are the reward.
        revision, trust_remote_code, device_map: As for `from_pretrained`.
        dtype: Default: float32 on a CPU, and the checkpoint's own on an accelerator.
        response_guard: `none`, `tokens` or `all`. Default: a CARD model's own setting, and else `tokens`.
        device: Default: this process's accelerator.
        timeout, retries: For a URL: the seconds to wait for a reply, and how often to ask again.
    """
    if not isinstance(model, str | os.PathLike):
        return _wrap(model, as_chat=bool(as_chat))
    if is_url(model):
        if any(value is not None for value in (as_chat, text_pair, label, revision, response_guard)):
            raise InputError("A server decides how its model reads texts. Give those flags to card-hf serve.")
        return RemoteScorer(str(model), timeout=timeout, retries=retries)
    device = torch.device(device or default_device())
    options: dict[str, Any] = {"dtype": dtype or default_dtype(device), "revision": revision}
    options |= {} if device_map is None else {"device_map": device_map}
    with loading(model):
        chosen = _chosen_format(
            model, revision, as_chat=as_chat, text_pair=text_pair, label=label, response_guard=response_guard
        )
        if find_file(model, ADAPTER_CONFIG_NAME, revision):
            loaded, tokenizer = load_adapter(model, trust_remote_code=trust_remote_code, **options)
        elif PreTrainedConfig.get_config_dict(model, revision=revision)[0].get("model_type") != CardConfig.model_type:
            loaded, tokenizer = load_classifier(
                model, has_label="label" in chosen, trust_remote_code=trust_remote_code, **options
            )
        else:
            loaded = None
        if loaded is not None and device_map is None:
            loaded.to(device)
        scorer: ClassifierScorer | CardScorer
        if loaded is not None and not isinstance(loaded, CardRewardModel):
            input_format = detect_format(loaded, tokenizer, **chosen)
            scorer = ClassifierScorer(loaded, tokenizer, input_format)
    if loaded is None:
        scorer = CardScorer.from_pretrained(model, device=device, **options)
    elif isinstance(loaded, CardRewardModel):
        scorer = CardScorer(loaded, tokenizer)
    if isinstance(scorer, CardScorer):
        scorer.as_chat = chosen.get("as_chat", scorer.as_chat)
        scorer.guard = ResponseGuard(scorer.tokenizer, response_guard or scorer.guard.level)
    scorer.revision = _commit(model, revision)
    return scorer


def name_of(source: object) -> str | None:
    """What to call a model or a data set that was given by name. It never holds a key."""
    if is_url(source):
        return without_password(str(source))
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _commit(model: str | os.PathLike[str], revision: str | None) -> str | None:
    """The Hub's cache names a snapshot's folder after it."""
    path = Path(find_file(model, ADAPTER_CONFIG_NAME, revision) or find_file(model, CONFIG_NAME, revision) or "")
    return path.parent.name if path.parent.parent.name == "snapshots" else None


def _wrap(model: Scorer | ScoringFunction | AsyncScoringFunction, *, as_chat: bool) -> BaseScorer:
    if isinstance(model, nn.Module):
        kind = type(model).__name__
        raise InputError(f"{kind} has no tokenizer. Pass its folder, or a function of prompts and responses.")
    if isinstance(model, BaseScorer) and not as_chat:
        return model
    if not callable(model) and not isinstance(model, Scorer):
        raise InputError(f"A model must be an id, a folder, a function or a Scorer, not {model!r:.60}.")
    return FunctionScorer(model if callable(model) else model.score, as_chat=as_chat)


def _chosen_format(model: str | os.PathLike[str], revision: str | None, **given: Any) -> dict[str, Any]:
    """What the user says, or else what `debias` saved beside the model."""
    given = {name: value for name, value in given.items() if value is not None}
    path = find_file(model, FORMAT_FILE, revision)
    saved = json.loads(Path(path).read_text(encoding="utf-8")) if path else {}
    if given.get("as_chat") or given.get("text_pair"):
        saved |= {"as_chat": False, "text_pair": False}
    return {name: value for name, value in (saved | given).items() if value is not None}
