"""Who trained a reward model decides how a text becomes tokens, which token is read, and where the head is stored.

Each family is one case of `family_of`, and states only how it differs from a stock sequence classifier.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers import PreTrainedTokenizerBase

from card_hf.checkpoints.checkpoint import Checkpoint
from card_hf.checkpoints.model_files import VALUE_HEAD
from card_hf.data.templates import TemplateMarkers
from card_hf.errors import InputError

WAY_ROUND = "Run it with its own library, and pass a function or a URL that scores with it as the model."


class ModelInput(NamedTuple):
    texts: list[str]  # a pair, or else pieces that are tokenised one by one
    add_special_tokens: bool = False
    is_pair: bool = False


@dataclass
class Family:
    """A stock sequence classifier, as TRL's `RewardTrainer` trains it."""

    trainer: str | None = None  # named in `describe()`
    auto_class: str = "AutoModelForSequenceClassification"
    # Or else the model chooses: a causal head takes the last token that is not its padding token.
    reads_last_token: bool = False
    head_name: str | None = None  # of a linear head on a causal model's last state, as it is stored
    head_file: Path | None = None  # if the head is not among the other weights
    takes_pairs: bool = False
    strips_ending: bool = False  # so that a text ends in the end token, with no newline after it
    closing_ids: Sequence[int] = ()  # follow every text
    most_tokens: int | None = None  # if the trainer's window is not the tokenizer's
    mean: float = 0.0  # the head's output is normalised by these two
    std: float = 1.0

    def pair(self, first: str, second: str, tokenizer: PreTrainedTokenizerBase) -> ModelInput:
        return ModelInput([first, second], add_special_tokens=True, is_pair=True)

    def chat(self, text: str, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers) -> ModelInput:
        """`text` has been through the model's own chat template."""
        return ModelInput([text])

    def plain(self, text: str, end_token: str, boundaries: Sequence[str]) -> ModelInput:
        """`boundaries` are what the tokenizer adds around a text. Nothing is added twice."""
        opening, closing = boundaries
        text = (text.removesuffix(end_token) + end_token).removesuffix(closing)
        if opening and text.startswith(opening):
            return ModelInput([text + closing])
        return ModelInput([text], add_special_tokens=True)


class OpenRLHF(Family):
    def chat(self, text: str, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers) -> ModelInput:
        return self.plain(text, tokenizer.eos_token, ())

    def plain(self, text: str, end_token: str, boundaries: Sequence[str]) -> ModelInput:
        text = text.rstrip("\n")
        return ModelInput([text if text.endswith(end_token) else f"{text} {end_token}"])


class LlamaFactory(Family):
    def chat(self, text: str, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers) -> ModelInput:
        # Each answer is tokenised apart from what precedes it. A template that does not close it gets an end token.
        pieces = re.split(f"(?<={re.escape(markers.opening)})", text) if markers.opening else [text]
        is_closed = markers.closing.strip() or text.endswith(tokenizer.eos_token)
        return ModelInput(pieces if is_closed else [*pieces, tokenizer.eos_token])


class CrossEncoder(Family):
    """The reward is the logit, before the activation that sentence-transformers applies."""

    def __init__(self, settings: dict[str, Any], module: dict[str, Any]) -> None:
        super().__init__("sentence-transformers", takes_pairs=True)
        processing = module.get("processing_kwargs", {})
        self.instruction = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        self.messages = module.get("modality_config", {}).get("message")
        self.template_options = processing.get("chat_template", {})
        self.most_tokens = processing.get("text", {}).get("max_length") or module.get("max_seq_length")

    def pair(self, first: str, second: str, tokenizer: PreTrainedTokenizerBase) -> ModelInput:
        if self.messages is None:
            return super().pair(self.instruction + first, second, tokenizer)
        turns = [("system", self.instruction)] * bool(self.instruction) + [("query", first), ("document", second)]
        is_flat = self.messages.get("format") == "flat"
        chat = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]} for role, text in turns
        ]
        return ModelInput([tokenizer.apply_chat_template(chat, tokenize=False, **self.template_options)])


def family_of(checkpoint: Checkpoint) -> Family:
    config, task = checkpoint.config, checkpoint.adapter and checkpoint.adapter.task_type
    if task != "SEQ_CLS" and (head_file := checkpoint.file(*VALUE_HEAD)):
        return LlamaFactory("LLaMA-Factory", reads_last_token=True, head_name="v_head.summary", head_file=head_file)
    if (head_name := config.get("value_head_prefix")) is not None:
        scale = {name: config[name] for name in ("mean", "std") if name in config and config.get("normalize_reward")}
        return OpenRLHF("OpenRLHF", reads_last_token=True, head_name=head_name, strips_ending=True, **scale)
    if (settings := checkpoint.json("config_sentence_transformers.json")).get("model_type") == "CrossEncoder":
        if later := [module["type"].rpartition(".")[2] for module in checkpoint.json("modules.json")][1:]:
            raise InputError(
                f"its score comes from sentence-transformers' {later[-1]} module, not from a classifier. {WAY_ROUND}"
            )
        return CrossEncoder(settings, checkpoint.json("sentence_bert_config.json"))
    architecture, classes = (config.get("architectures") or [""])[0], config.get("auto_map", {})
    if task == "TOKEN_CLS" or (task != "SEQ_CLS" and architecture.endswith("ForTokenClassification")):
        return Family(auto_class="AutoModelForTokenClassification", reads_last_token=True)
    # Remote code that is mapped to `AutoModel` alone. A stock model keeps the map of the one that it was trained from.
    if "AutoModel" in classes and Family.auto_class not in classes and architecture not in dir(transformers):
        # InternLM2's is read at a reward token after the text.
        closing_ids = [config["reward_token_id"]] if "reward_token_id" in config else []
        return Family(auto_class="AutoModel", closing_ids=closing_ids)
    return Family()
