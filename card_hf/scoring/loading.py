"""From whatever the user names as a model to a scorer."""

import copy
import os
from typing import Any, TypeAlias

import torch
from torch import nn

from card_hf.checkpoints.checkpoint import Checkpoint
from card_hf.checkpoints.loading import blaming_own_code, load_checkpoint
from card_hf.checkpoints.model_files import FORMAT_FILE
from card_hf.errors import InputError, loading
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import CardRewardModel
from card_hf.scoring.batching import limit_batches
from card_hf.scoring.card_scorer import FORMAT_FIELDS, CardScorer, default_device, default_dtype
from card_hf.scoring.correction import CorrectedScorer, Correction, read_corrections
from card_hf.scoring.exported import import_openvino
from card_hf.scoring.function_scorer import FunctionScorer, RewardFunction, names_function
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.options import RUNTIMES
from card_hf.scoring.probes import longest_batched, use_openvino
from card_hf.scoring.reading import detect_format
from card_hf.scoring.remote import RETRIES, TIMEOUT, RemoteScorer, is_url, without_password
from card_hf.scoring.scorer import BaseScorer, Scorer

ModelSource: TypeAlias = str | os.PathLike[str] | Scorer | RewardFunction


def load_scorer(
    model: ModelSource,
    *,
    correction: str | os.PathLike[str] | list[Correction] | None = None,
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
    dequantize: bool = False,
    max_batch_tokens: int | None = None,
    runtime: str = "torch",
) -> BaseScorer:
    """A `Scorer`, which is also a reward function for TRL. Its `describe()` says how it reads a text.

    Args:
        model: The id or folder of a CARD model, of another's reward model or of a LoRA adapter; the URL of
            `card-hf serve`; another `Scorer`; or a reward function, itself or as `file.py:name`. The function takes
            TRL's keywords, or a list of prompts and a list of responses, and may be async.
        correction: The folder that `debias` wrote for this function or URL, or for a sum that it is a part of.
        as_chat: Send plain strings through the chat template, or to a function as messages. Default: if the model has
            a template of its own, or the function's `completions` are annotated as lists of dicts.
        text_pair: Give prompt and response as two texts. Default: for models known to be trained so.
        label: For a classifier with several labels, the one whose log-odds are the reward.
        revision, trust_remote_code, device_map: As for `from_pretrained`.
        dtype: Default: float32 on a CPU, and the checkpoint's own on an accelerator.
        response_guard: `none`, `tokens` or `all`. Default: a CARD model's own setting, and else `tokens`.
        device: Default: this process's accelerator.
        timeout, retries: For a URL: the seconds to wait for a reply, and how often to ask again.
        dequantize: Unpack quantised weights into `dtype`, and merge an adapter into them.
        max_batch_tokens: The most tokens that a model reads at once. A batch that does not fit in memory is split.
        runtime: `torch`, or `openvino`, which runs on a CPU and holds another copy of the weights.
    """
    if correction is not None:
        reading = {name: value for name, value in locals().items() if name != "correction"}
        corrections = correction if isinstance(correction, list) else read_corrections(correction)
        return CorrectedScorer(load_scorer(**reading), corrections)
    if runtime not in RUNTIMES:
        raise InputError(f"Unknown runtime {runtime!r}; choose from {', '.join(RUNTIMES)}.")
    if isinstance(model, nn.Module):
        raise InputError(
            f"{type(model).__name__} has no tokenizer. Pass its folder, or a function that scores with it."
        )
    if not isinstance(model, str | os.PathLike):
        given = _set_up(model, max_batch_tokens, runtime) if isinstance(model, ModelScorer) else model
        if isinstance(given, BaseScorer) and (not as_chat or (isinstance(given, FunctionScorer) and given.as_chat)):
            return given
        return FunctionScorer(given, as_chat=as_chat)
    if is_url(model):
        if any(value is not None for value in (as_chat, text_pair, label, revision, response_guard)):
            raise InputError("A server decides how its model reads texts. Give those flags to card-hf serve.")
        return RemoteScorer(str(model), timeout=timeout, retries=retries)
    if names_function(model):
        return FunctionScorer(os.fspath(model), as_chat=as_chat)
    if os.fspath(model).endswith(".py") and os.path.isfile(model):
        raise InputError(f"Name the reward function too, as in {model}:my_reward.")
    if runtime == "openvino":
        import_openvino()
    device = torch.device(device or (default_device() if runtime == "torch" else "cpu"))
    options: dict[str, Any] = {"dtype": dtype or default_dtype(device)}
    options |= {} if device_map is None else {"device_map": device_map}
    checkpoint = Checkpoint(model, revision)
    with loading(model):
        chosen = _chosen_format(
            checkpoint, as_chat=as_chat, text_pair=text_pair, label=label, response_guard=response_guard
        )
        is_card_model = checkpoint.adapter is None and checkpoint.config.get("model_type") == CardConfig.model_type
    if is_card_model:
        options |= {name: chosen[name] for name in FORMAT_FIELDS if name in chosen}
        scorer: ModelScorer = CardScorer.from_pretrained(model, device=device, revision=revision, **options)
    else:
        with loading(model), blaming_own_code(trust_remote_code and "auto_map" in checkpoint.config):
            scorer = _load(checkpoint, chosen, device, trust_remote_code, dequantize=dequantize, **options)
    scorer.revision = checkpoint.commit
    with loading(model):
        return _set_up(scorer, max_batch_tokens, runtime)


def name_of(source: object) -> str | None:
    """What to call a model or a data set that was given by name. It never holds a key."""
    if is_url(source):
        return without_password(str(source))
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _load(
    checkpoint: Checkpoint, chosen: dict[str, Any], device: torch.device, trust_remote_code: bool, **options: Any
) -> ModelScorer:
    """Another's model, or an adapter on any model."""
    model, tokenizer, family = load_checkpoint(
        checkpoint, has_label="label" in chosen, trust_remote_code=trust_remote_code, **options
    )
    if "device_map" not in options:
        model.to(device)
    if isinstance(model.eval(), CardRewardModel):
        model.config.update({name: chosen[name] for name in FORMAT_FIELDS if name in chosen})
        return CardScorer(model, tokenizer)
    input_format = detect_format(model, tokenizer, takes_pairs=family.takes_pairs, **chosen)
    scorer = ModelScorer(model, tokenizer, input_format, family)
    scorer.name = os.path.basename(os.path.abspath(checkpoint.model_id))
    scorer.checkpoint, scorer.trusts_remote_code = checkpoint, trust_remote_code
    scorer.longest_batched = longest_batched(scorer)
    return scorer


def _set_up(scorer: ModelScorer, max_batch_tokens: int | None, runtime: str) -> ModelScorer:
    limit_batches(scorer.model.base_model, max_batch_tokens)
    if runtime == "openvino" and scorer.runtime is None:
        use_openvino(scorer := copy.copy(scorer))
    return scorer


def _chosen_format(checkpoint: Checkpoint, **given: Any) -> dict[str, Any]:
    """What the user says, or else what was saved beside the model."""
    given = {name: value for name, value in given.items() if value is not None}
    saved = checkpoint.json(FORMAT_FILE) if checkpoint.own_file(FORMAT_FILE) else {}
    if given.get("as_chat") or given.get("text_pair"):
        saved |= {"as_chat": False, "text_pair": False}
    return {name: value for name, value in (saved | given).items() if value is not None}
