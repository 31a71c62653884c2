"""How a reward model was given its texts in training, so that it is given them in the same way."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.model_files import FORMAT_FILE
from card_hf.errors import InputError

# What sentence-transformers writes into the config of a cross-encoder.
CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
# Only the name tells these, as their configs say nothing.
PAIR_MODEL_NAMES = re.compile(r"reward-model-(deberta|electra)|(^|/)cross-encoder/|bge-reranker-(base|large|v2-m3)")
# Only a chat model ends its texts with one of these.
END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>")
LACKS_TEMPLATE = "it lacks its chat template, chat_template.jinja, so its scores would be wrong."


@dataclass(frozen=True)
class InputFormat:
    """Saved beside a stock model, whose config has no place for it. docs/reference.md describes each field."""

    as_chat: bool
    text_pair: bool
    label: str | None = None
    response_guard: str = "tokens"
    has_template: bool = False  # of its own, so a copy without one is incomplete
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # a row's own replace these
    writes_out_tools: bool = True  # under a template that would drop them
    end_token: str | None = None  # known if it learnt from plain strings, which are then read exactly as TRL reads them
    doubles_start_token: bool = False  # of a string that has it already, as TRL did before 1.21

    def save(self, directory: Path) -> None:
        (directory / FORMAT_FILE).write_text(json.dumps(asdict(self), indent=2), encoding="utf-8")


def detect_format(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    takes_pairs: bool = False,
    as_chat: bool | None = None,
    text_pair: bool | None = None,
    has_template: bool = False,
    **others: Any,
) -> InputFormat:
    """`takes_pairs` is what the model's family says. The other keywords are the user's, or were saved with it."""
    if text_pair is None:
        is_cross_encoder = takes_pairs or any(hasattr(model.config, name) for name in CROSS_ENCODER_FIELDS)
        text_pair = not as_chat and (is_cross_encoder or bool(PAIR_MODEL_NAMES.search(model.name_or_path)))
    ends_turns = as_chat is None and not text_pair and tokenizer.eos_token in END_OF_TURN_TOKENS
    if tokenizer.chat_template is None and (ends_turns or (as_chat and has_template)):
        raise InputError(f"{LACKS_TEMPLATE} If it was trained on plain text, pass as_chat false.")
    if as_chat and text_pair:
        raise InputError("as_chat and text_pair exclude each other.")
    if as_chat is None:
        as_chat = tokenizer.chat_template is not None and not text_pair
    return InputFormat(as_chat, text_pair, has_template=tokenizer.chat_template is not None, **others)
