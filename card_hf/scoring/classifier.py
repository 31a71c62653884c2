"""Score with another's sequence classifier, reading each text as its trainer did."""

import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.checkpoint import Checkpoint
from card_hf.checkpoints.families import Family, ModelInput
from card_hf.checkpoints.own_code import WAY_ROUND
from card_hf.data.examples import Example, checked, join
from card_hf.data.messages import Text
from card_hf.data.spool import chunks
from card_hf.data.templates import complete_tokenizer
from card_hf.errors import InputError
from card_hf.model.backbones import boundary_tokens, window_size
from card_hf.scoring.chat import TemplateMarkers, as_turns
from card_hf.scoring.cutting import within_reach
from card_hf.scoring.guard import ResponseGuard
from card_hf.scoring.input_format import InputFormat, detect_format, is_causal
from card_hf.scoring.model_scorer import ModelScorer


class ClassifierScorer(ModelScorer):
    """`cut_text_count` says how many texts exceeded the window. They lose their start, so that the response stays."""

    counter = "cut_text_count"
    reads_whole_texts = False
    checkpoint: Checkpoint | None = None  # from which it was loaded
    trusts_remote_code = False
    longest_batched = math.inf  # beside a text of more tokens, a score would depend on the batch

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        input_format: InputFormat | None = None,
        family: Family | None = None,
    ) -> None:
        self.model, self.family = model.eval(), family or Family()
        self.format = input_format or detect_format(model, tokenizer)
        self.label_index = _label_index(model, self.format.label)
        if not self.family.reads_last_token:
            self.padding_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self.end_token = (tokenizer.eos_token or "") if is_causal(model) else ""
        self.markers = None if tokenizer.chat_template is None or self.text_pair else TemplateMarkers(tokenizer)
        self.guard = ResponseGuard(tokenizer, self.format.response_guard)
        self.tokenizer = complete_tokenizer(tokenizer)
        self.boundaries = [tokenizer.decode(ids) for ids in boundary_tokens(tokenizer)]
        self.window = self.family.most_tokens or window_size(model.base_model, tokenizer)
        self.cut_text_count = 0
        has_cache = is_causal(model) and getattr(model.config.get_text_config(), "use_cache", False)
        takes_it = {"use_cache", "kwargs"} & inspect.signature(model.forward).parameters.keys()
        self._no_cache = {"use_cache": False} if has_cache and takes_it else {}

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
        how += (
            f", as {self.family.trainer} does"
            if self.family.trainer and self.text_pair == self.family.takes_pairs
            else ""
        )
        how += "; normalised by its config's mean and std" if (self.family.mean, self.family.std) != (0, 1) else ""
        if self.longest_batched < self.window:
            beyond = f" beyond {self.longest_batched} tokens" if self.longest_batched else ""
            how += f"; one text at a time{beyond}, as its scores depend on the batch"
        return how + ("" if self.format.label is None else f"; the reward is the log-odds of {self.format.label}")

    def notes(self) -> list[str]:
        cut = [f"{self.cut_text_count} cut to its window, which can hide an edit"] if self.cut_text_count else []
        return cut + self.guard.notes()

    def encode(self, prompts: Sequence[Text], responses: Sequence[Text]) -> list[Tensor]:
        inputs = (self._reachable(self._input(*sides)) for sides in zip(prompts, responses, strict=True))
        return [
            self._fitted(given, encoding)
            for chunk in chunks(inputs, lambda given: sum(map(len, given.texts)))
            for given, encoding in zip(chunk, self._tokenize(chunk), strict=True)
        ]

    def rewards(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        if len(tokens) > 1 and tokens.shape[1] > self.longest_batched:
            rows = zip(tokens, attention_mask, attention_mask.sum(1).tolist(), strict=True)
            return torch.cat([self.rewards(row[None, :length], mask[None, :length]) for row, mask, length in rows])
        ids, types = (tokens, {}) if tokens.ndim == 2 else (tokens[..., 0], {"token_type_ids": tokens[..., 1]})
        ends = torch.arange(len(ids), device=ids.device), attention_mask.sum(1) - 1
        with self._padding(ids, ids[ends]) as padding_id:
            ids = ids.masked_fill(attention_mask == 0, padding_id)
            outputs = self.model(input_ids=ids, attention_mask=attention_mask, **types, **self._no_cache)
        logits = getattr(outputs, "logits", outputs)
        if not isinstance(logits, Tensor):
            raise InputError(f"{type(self.model).__name__} gives no logits, so it has no plain head. {WAY_ROUND}")
        if logits.ndim == 3 and logits.shape[1] == ids.shape[1]:
            logits = logits[ends[0].to(logits.device), ends[1].to(logits.device)]
        return self.reward_from(logits.reshape(len(tokens), -1))

    @contextmanager
    def _padding(self, ids: Tensor, last_ids: Tensor) -> Iterator[int]:
        """A causal head finds each text's end by the padding id. To read the last token, it is lent a spare id."""
        if self.padding_id is not None or not hasattr(self.model, "score"):
            yield self.padding_id or 0
            return
        counts = ids.cpu().flatten().bincount(minlength=self.tokenizer.vocab_size)
        counts[last_ids.cpu()] = ids.numel() + 1
        config = self.model.config.get_text_config()
        own, config.pad_token_id = getattr(config, "pad_token_id", None), int(counts.argmin())
        try:
            yield config.pad_token_id
        finally:
            config.pad_token_id = own

    def reward_from(self, outputs: Tensor) -> Tensor:
        outputs, own = outputs.float(), self.label_index
        if outputs.shape[1] == 1:
            return (outputs[:, 0] - self.family.mean) / self.family.std
        if self.format.label is None:
            raise InputError(f"The model gives {outputs.shape[1]} numbers for a text. Name the reward's with label.")
        if self.model.config.problem_type in ("multi_label_classification", "regression"):
            return outputs[:, own]
        return outputs[:, own] - torch.cat([outputs[:, :own], outputs[:, own + 1 :]], dim=1).logsumexp(1)

    def _input(self, prompt: Text, response: Text) -> ModelInput:
        response, family, tokenizer = self.guard(prompt, response), self.family, self.tokenizer
        if self.text_pair:
            example = Example(prompt, response)
            return family.pair(checked(example.prompt_text), checked(example.response_text), tokenizer)
        if self.markers is not None and self.markers.are_in(prompt, response):
            start = self.markers.start_token
            return family.chat(start + join(prompt, response, tokenizer).removeprefix(start), tokenizer, self.markers)
        if self.format.as_chat:
            prompt, response = as_turns(prompt, response)
        text = join(prompt, response, tokenizer)
        if self.markers is not None and list in (type(prompt), type(response)):
            return family.chat(text, tokenizer, self.markers)
        return family.plain(text, self.end_token, self.boundaries)

    @property
    def _room(self) -> int:
        return self.window - len(self.family.closing_ids)

    def _reachable(self, given: ModelInput) -> ModelInput:
        texts = [within_reach(text, self.tokenizer, self._room, keeps_start=given.is_pair) for text in given.texts]
        return given._replace(texts=texts)

    def _fitted(self, given: ModelInput, encoding: Any) -> Tensor:
        closing, room = list(self.family.closing_ids), self._room
        if len(encoding["input_ids"]) > room:
            self.cut_text_count += 1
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
            parts = iter(
                tokenize([text for each in group for text in each.texts], return_attention_mask=False).input_ids
            )
            yield from ({"input_ids": [token for _ in each.texts for token in next(parts)]} for each in group)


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
