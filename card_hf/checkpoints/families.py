"""Who trained a reward model decides how a text becomes tokens, which token is read, and where the head is stored.

Each family is one entry of `FAMILIES`, and states only how it differs from a stock sequence classifier.
"""

import re
from collections.abc import Sequence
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


class Family:
    """A stock sequence classifier, as TRL's `RewardTrainer` trains it."""

    trainer: str | None = None  # named in `describe()`
    auto_class = "AutoModelForSequenceClassification"
    # Or else the model chooses: a causal head takes the last token that is not its padding token.
    reads_last_token = False
    head_name: str | None = None  # of a linear head on a causal model's last state, as it is stored
    head_file: Path | None = None  # if the head is not among the other weights
    takes_pairs = False
    strips_ending = False  # so that a text ends in the end token, with no newline after it
    closing_ids: Sequence[int] = ()  # follow every text
    most_tokens: int | None = None  # if the trainer's window is not the tokenizer's
    mean, std = 0.0, 1.0  # by which the head's output is normalised

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> "Family | None":
        return cls()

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
    trainer, reads_last_token, strips_ending = "OpenRLHF", True, True

    def __init__(self, config: dict[str, Any]) -> None:
        self.head_name = config["value_head_prefix"]
        if config.get("normalize_reward"):
            self.mean, self.std = config.get("mean", 0.0), config.get("std", 1.0)

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Family | None:
        return cls(checkpoint.config) if "value_head_prefix" in checkpoint.config else None

    def chat(self, text: str, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers) -> ModelInput:
        return self.plain(text, tokenizer.eos_token, ())

    def plain(self, text: str, end_token: str, boundaries: Sequence[str]) -> ModelInput:
        text = text.rstrip("\n")
        return ModelInput([text if text.endswith(end_token) else f"{text} {end_token}"])


class LlamaFactory(Family):
    trainer, reads_last_token, head_name = "LLaMA-Factory", True, "v_head.summary"

    def __init__(self, head_file: Path) -> None:
        self.head_file = head_file

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Family | None:
        has_other_head = checkpoint.adapter and checkpoint.adapter.task_type == "SEQ_CLS"
        return cls(path) if not has_other_head and (path := checkpoint.file(*VALUE_HEAD)) else None

    def chat(self, text: str, tokenizer: PreTrainedTokenizerBase, markers: TemplateMarkers) -> ModelInput:
        # Each answer is tokenised apart from what precedes it. A template that does not close it gets an end token.
        pieces = re.split(f"(?<={re.escape(markers.opening)})", text) if markers.opening else [text]
        is_closed = markers.closing.strip() or text.endswith(tokenizer.eos_token)
        return ModelInput(pieces if is_closed else [*pieces, tokenizer.eos_token])


class CrossEncoder(Family):
    """The reward is the logit, before the activation that sentence-transformers applies."""

    trainer, takes_pairs = "sentence-transformers", True

    def __init__(self, settings: dict[str, Any], module: dict[str, Any]) -> None:
        processing = module.get("processing_kwargs", {})
        self.instruction = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        self.messages = module.get("modality_config", {}).get("message")
        self.template_options = processing.get("chat_template", {})
        self.most_tokens = processing.get("text", {}).get("max_length") or module.get("max_seq_length")

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Family | None:
        settings = checkpoint.json("config_sentence_transformers.json")
        if settings.get("model_type") != "CrossEncoder":
            return None
        if later := [module["type"].rpartition(".")[2] for module in checkpoint.json("modules.json")][1:]:
            raise InputError(
                f"its score comes from sentence-transformers' {later[-1]} module, not from a classifier. {WAY_ROUND}"
            )
        return cls(settings, checkpoint.json("sentence_bert_config.json"))

    def pair(self, first: str, second: str, tokenizer: PreTrainedTokenizerBase) -> ModelInput:
        if self.messages is None:
            return super().pair(self.instruction + first, second, tokenizer)
        turns = [("system", self.instruction)] * bool(self.instruction) + [("query", first), ("document", second)]
        is_flat = self.messages.get("format") == "flat"
        chat = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]} for role, text in turns
        ]
        return ModelInput([tokenizer.apply_chat_template(chat, tokenize=False, **self.template_options)])


class TokenClassifier(Family):
    auto_class, reads_last_token = "AutoModelForTokenClassification", True

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Family | None:
        task = checkpoint.adapter and checkpoint.adapter.task_type
        is_one = task != "SEQ_CLS" and checkpoint.architecture.endswith("ForTokenClassification")
        return cls() if is_one or task == "TOKEN_CLS" else None


class OwnModelClass(Family):
    """Remote code that is mapped to `AutoModel` alone. InternLM2's is read at a reward token after the text."""

    auto_class = "AutoModel"

    def __init__(self, config: dict[str, Any]) -> None:
        self.closing_ids = [config["reward_token_id"]] if "reward_token_id" in config else []

    @classmethod
    def recognise(cls, checkpoint: Checkpoint) -> Family | None:
        classes = checkpoint.config.get("auto_map", {})
        is_mapped = cls.auto_class in classes and Family.auto_class not in classes
        # A stock model keeps the `auto_map` of the one that it was trained from.
        return cls(checkpoint.config) if is_mapped and checkpoint.architecture not in dir(transformers) else None


FAMILIES = (LlamaFactory, OpenRLHF, CrossEncoder, TokenClassifier, OwnModelClass, Family)


def family_of(checkpoint: Checkpoint) -> Family:
    return next(filter(None, (family.recognise(checkpoint) for family in FAMILIES)))
