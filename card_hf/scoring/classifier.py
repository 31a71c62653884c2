"""Score with another's sequence classifier, reading each text as its trainer did."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.examples import Example, checked, join
from card_hf.data.messages import Text
from card_hf.errors import InputError
from card_hf.model.backbones import boundary_tokens, window_size
from card_hf.scoring.chat import TemplateMarkers, as_turns
from card_hf.scoring.guard import ResponseGuard
from card_hf.scoring.input_format import InputFormat, detect_format, is_causal
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.tokens import complete_tokenizer


class ClassifierScorer(ModelScorer):
    """`cut_text_count` says how many texts exceeded the window. They lose their start, so that the response stays."""

    counter = "cut_text_count"

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, input_format: InputFormat | None = None
    ) -> None:
        self.model = model.eval()
        self.format = input_format or detect_format(model, tokenizer)
        self.label_index = _label_index(model, self.format.label)
        self.padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.end_token = (tokenizer.eos_token or "") if is_causal(model) else ""
        self.markers = None if tokenizer.chat_template is None else TemplateMarkers(tokenizer)
        self.guard = ResponseGuard(tokenizer, self.format.response_guard)
        self.tokenizer = complete_tokenizer(tokenizer)
        self.boundaries = [tokenizer.decode(ids) for ids in boundary_tokens(tokenizer)]
        self.window = window_size(model.base_model, tokenizer)
        self.cut_text_count = 0
        has_cache = is_causal(model) and getattr(model.config.get_text_config(), "use_cache", False)
        self._no_cache = {"use_cache": False} if has_cache else {}

    @property
    def text_pair(self) -> bool:
        return self.format.text_pair

    def describe(self) -> str:
        if self.text_pair:
            how = "prompt and response as a pair of texts"
        elif self.format.as_chat:
            how = f"prompt and response as two turns, through {'its own' if self.markers else 'a plain'} chat template"
        else:
            how = "prompt and response as one text" + (f", followed by {self.end_token}" if self.end_token else "")
            how += "" if self.markers is None else "; message lists through its own chat template"
        return how + ("" if self.format.label is None else f"; the reward is the log-odds of {self.format.label}")

    def notes(self) -> list[str]:
        return [f"{self.cut_text_count} cut to its window, which can hide an edit"] if self.cut_text_count else []

    def encode(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Tensor]:
        return [self._tokens(*self._texts(*sides)) for sides in zip(prompts, responses, strict=True)]

    def rewards(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        if self.padding_id is None and len(tokens) > 1:
            # A causal head finds each text's end by the padding id, and without one it reads a single text.
            rows = zip(tokens, attention_mask, attention_mask.sum(1).tolist(), strict=True)
            return torch.cat([self.rewards(row[None, :length], mask[None, :length]) for row, mask, length in rows])
        inputs = (
            {"input_ids": tokens}
            if tokens.ndim == 2
            else {"input_ids": tokens[..., 0], "token_type_ids": tokens[..., 1]}
        )
        inputs["input_ids"] = inputs["input_ids"].masked_fill(attention_mask == 0, self.padding_id or 0)
        logits = self.model(**inputs, attention_mask=attention_mask, **self._no_cache).logits
        return self.reward_from(logits.reshape(len(tokens), -1))

    def reward_from(self, outputs: Tensor) -> Tensor:
        outputs, own = outputs.float(), self.label_index
        if outputs.shape[1] == 1:
            return outputs[:, 0]
        if self.format.label is None:
            raise InputError(f"The model gives {outputs.shape[1]} numbers for a text. Name the reward's with label.")
        if self.model.config.problem_type in ("multi_label_classification", "regression"):
            return outputs[:, own]
        return outputs[:, own] - torch.cat([outputs[:, :own], outputs[:, own + 1 :]], dim=1).logsumexp(1)

    def _texts(self, prompt: Text, response: Text) -> tuple[list[str], bool]:
        """One text or two, and whether the tokenizer is to add its special tokens."""
        response = self.guard(prompt, response)
        if self.text_pair:
            example = Example(prompt, response)
            return [checked(example.prompt_text), checked(example.response_text)], True
        if self.markers is not None and self.markers.are_in(prompt, response):
            start = self.markers.start_token
            return [start + join(prompt, response, self.tokenizer).removeprefix(start)], False
        if self.format.as_chat:
            prompt, response = as_turns(prompt, response)
        text = join(prompt, response, self.tokenizer)
        if self.markers is not None and list in (type(prompt), type(response)):
            return [text], False
        opening, closing = self.boundaries
        if not text.endswith(self.end_token):
            text += self.end_token
        if opening and text.startswith(opening):
            return [text.removesuffix(closing) + closing], False
        return [text.removesuffix(closing)], True

    def _tokens(self, texts: list[str], add_special_tokens: bool) -> Tensor:
        options: dict[str, Any] = {"add_special_tokens": add_special_tokens, "verbose": False}
        encoding = self.tokenizer(*texts, **options)
        if len(encoding["input_ids"]) > self.window:
            self.cut_text_count += 1
            side, self.tokenizer.truncation_side = self.tokenizer.truncation_side, "right" if self.text_pair else "left"
            encoding = self.tokenizer(*texts, **options, truncation=True, max_length=self.window)
            self.tokenizer.truncation_side = side
        ids = torch.tensor(encoding["input_ids"], dtype=torch.int32)
        if not len(ids):
            raise InputError("A text is empty, and this model has no token to read in its place.")
        if self.text_pair and "token_type_ids" in encoding:
            return torch.stack([ids, ids.new_tensor(encoding["token_type_ids"])], dim=1)
        return ids


def _label_index(model: PreTrainedModel, label: str | None) -> int:
    names = {index: str(name) for index, name in model.config.id2label.items()}
    if label is None:
        return 0
    spellings = {name.casefold(): index for index, name in names.items()} | {
        name: index for index, name in names.items()
    }
    if (index := spellings.get(label, spellings.get(label.casefold()))) is not None:
        return int(index)
    raise InputError(f"it has no label {label!r}; its labels are {', '.join(names.values())}.")
