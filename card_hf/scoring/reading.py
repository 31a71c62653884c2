"""From a prompt and a response to token ids, as the model learnt them. Every trainer and scorer takes this one path."""

import copy
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.families import Family, ModelInput
from card_hf.checkpoints.model_files import FORMAT_FILE
from card_hf.data.examples import Example, checked
from card_hf.data.messages import Text, reasoning_field
from card_hf.data.spool import chunks
from card_hf.data.templates import PLAIN_CHAT_TEMPLATE, TemplateMarkers, as_turns, join
from card_hf.errors import InputError
from card_hf.model.backbones import boundary_tokens
from card_hf.scoring.guard import OPENING_BLOCK, ResponseGuard

# What sentence-transformers writes into the config of a cross-encoder.
CROSS_ENCODER_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
# Only the name tells these, as their configs say nothing.
PAIR_MODEL_NAMES = re.compile(r"reward-model-(deberta|electra)|(^|/)cross-encoder/|bge-reranker-(base|large|v2-m3)")
# Only a chat model ends its texts with one of these.
END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>")
LACKS_TEMPLATE = "it lacks its chat template, chat_template.jinja, so its scores would be wrong."
# What is counted about the texts, as it is worded in a note.
CUT = "cut to its window, which can hide an edit"
UNREAD_REASONING = "with reasoning, which its chat template drops"
# More than any natural text has.
CHARACTERS_PER_TOKEN = 16
# The tokens next to a cut may differ from the whole text's.
SPARE_TOKENS = 256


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


class TextReader:
    """Guards the response, joins it to its prompt, and tokenises the result.

    A text of more than `window` tokens loses its start, so that the response stays. A CARD model has no `window`: it
    gets whole texts, and adds its own boundary tokens. `end_token` follows plain strings, unless the format has one.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        input_format: InputFormat,
        family: Family,
        window: int | None = None,
        end_token: str = "",
    ) -> None:
        self.format, self.family, self.window = input_format, family, window
        self.end_token = end_token if input_format.end_token is None else input_format.end_token
        self.markers = None if tokenizer.chat_template is None else TemplateMarkers(tokenizer)
        self.guard = ResponseGuard(tokenizer, self.markers, input_format.response_guard)
        self.boundaries = [tokenizer.decode(ids) for ids in boundary_tokens(tokenizer)]
        self.tokenizer = tokenizer
        if self.markers is None:
            # On a copy, or the tokenizer would be saved with a template that its model never learnt.
            self.tokenizer = copy.copy(tokenizer)
            self.tokenizer.chat_template = PLAIN_CHAT_TEMPLATE

    def encode(self, examples: Iterable[Example], counts: Counter[str]) -> list[Tensor]:
        """Each text's token ids, `[tokens]`, or ids beside their token types, `[tokens, 2]`."""
        inputs = (self._reachable(self._input(example, counts)) for example in examples)
        return [
            self._fitted(given, encoding, counts)
            for chunk in chunks(inputs, lambda given: sum(map(len, given.texts)))
            for given, encoding in zip(chunk, self._tokenize(chunk), strict=True)
        ]

    def text(self, example: Example) -> str:
        """What is tokenised."""
        return "".join(self._input(example, Counter()).texts)

    def _input(self, example: Example, counts: Counter[str]) -> ModelInput:
        form, family, tokenizer, markers = self.format, self.family, self.tokenizer, self.markers
        prompt, response = example.prompt, self.guard(example.prompt, example.response, counts)
        if form.text_pair:
            guarded = Example(prompt, response)
            return family.pair(checked(guarded.prompt_text), checked(guarded.response_text), tokenizer)

        learnt_strings = form.end_token is not None and not form.as_chat
        is_templated = markers is not None and not learnt_strings and markers.are_in(prompt, response)
        if form.as_chat and not is_templated:
            prompt, response = as_turns(prompt, _without_joint(response) if isinstance(prompt, str) else response)
        options = {"defaults": form.chat_template_kwargs, "writes_out_tools": form.writes_out_tools}
        text, is_chat = join(prompt, response, tokenizer, **options), list in (type(prompt), type(response))
        counts[UNREAD_REASONING] += is_chat and any(each.strip() not in text for each in _reasoning(response))

        if self.window is None:
            return ModelInput([text])
        if markers is not None and (is_chat or is_templated):
            start = markers.start_token if is_templated else ""
            return family.chat(start + text.removeprefix(start), tokenizer, markers)
        if learnt_strings:
            has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
            text = text.removesuffix(self.end_token) + self.end_token
            return ModelInput([text], add_special_tokens=form.doubles_start_token or not has_start)
        return family.plain(text, self.end_token, self.boundaries)

    def _reachable(self, given: ModelInput) -> ModelInput:
        if self.window is None:
            return given
        texts = [within_reach(text, self.tokenizer, self.window, keeps_start=given.is_pair) for text in given.texts]
        return given._replace(texts=texts)

    def _fitted(self, given: ModelInput, encoding: Any, counts: Counter[str]) -> Tensor:
        if self.window is None:
            return torch.tensor(encoding["input_ids"], dtype=torch.int32)
        closing = list(self.family.closing_ids)
        if len(encoding["input_ids"]) > (room := self.window - len(closing)):
            counts[CUT] += 1
            side, self.tokenizer.truncation_side = self.tokenizer.truncation_side, "right" if given.is_pair else "left"
            (encoding,) = self._tokenize([given], truncation=True, max_length=room)
            self.tokenizer.truncation_side = side
        found = encoding["input_ids"][-room:]
        ids = torch.tensor(found if found[-1:] == closing else found + closing, dtype=torch.int32)
        if not len(ids):
            raise InputError("A text is empty, and this model has no token to read in its place.")
        if given.is_pair and "token_type_ids" in encoding:
            return torch.stack([ids, ids.new_tensor(encoding["token_type_ids"])], dim=1)
        return ids

    def _tokenize(self, inputs: list[ModelInput], **options: Any) -> Iterator[Any]:
        """Many texts in one call, for all cores. Pairs go alone, as a batch reads an empty response differently."""
        for (is_pair, adds), alike in itertools.groupby(inputs, lambda each: (each.is_pair, each.add_special_tokens)):
            tokenize, group = partial(self.tokenizer, add_special_tokens=adds, verbose=False, **options), list(alike)
            if is_pair:
                yield from (tokenize(*each.texts) for each in group)
                continue
            pieces = [text for each in group for text in each.texts]
            parts = iter(tokenize(pieces, return_attention_mask=False).input_ids)
            yield from ({"input_ids": [token for _ in each.texts for token in next(parts)]} for each in group)


def within_reach(text: str, tokenizer: PreTrainedTokenizerBase, window: int, *, keeps_start: bool) -> str:
    """The text's start or end, with more tokens than the window holds. A text that is not far longer stays whole.

    A tokenizer truncates only after reading the whole text, which takes some hundred bytes for each character.
    """
    wanted = window + SPARE_TOKENS
    size = CHARACTERS_PER_TOKEN * wanted
    while 2 * size < len(text):
        # At a space if there is one, since where a run of digits or letters starts decides all of its tokens.
        if keeps_start:
            part = text[:size]
        else:
            space = text.rfind(" ", len(text) - 2 * size, len(text) - size)
            part = text[space if space >= 0 else -size :]
        if len(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]) > wanted:
            return part
        size *= 4
    return text


def _without_joint(response: Text) -> Text:
    """The one space that parts a plain response from its prompt is no part of a turn, but indentation is."""
    has_joint = isinstance(response, str) and response.startswith(" ") and not response[1:2].isspace()
    return response[1:] if has_joint else response


def _reasoning(response: Text) -> Iterator[str]:
    """In its messages' own field for it, and in the blocks that open them."""
    for message in [{"content": response}] if isinstance(response, str) else response:
        yield str(message[name]) if (name := reasoning_field(message)) else ""
        if block := OPENING_BLOCK.match(message["content"]):
            yield block[2]
