"""A reward model with its tokenizer."""

import inspect
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, HfApi
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.checkpoints.checkpoint import Checkpoint
from card_hf.checkpoints.families import WAY_ROUND, Family
from card_hf.checkpoints.model_files import files_in
from card_hf.checkpoints.publishing import open_repository, replacing_model, upload_model
from card_hf.data.examples import Example
from card_hf.errors import InputError
from card_hf.model.backbones import window_size
from card_hf.scoring.batching import map_batches
from card_hf.scoring.reading import CUT, InputFormat, TextReader, detect_format
from card_hf.scoring.rerouting import Forward, Route, lock_of
from card_hf.scoring.scorer import BaseScorer, ScorerError


class ModelScorer(BaseScorer):
    """Scores with a sequence classifier, reading each text as its trainer did."""

    reads_whole_texts = False
    long_texts = CUT  # how a note calls those that exceed the window
    checkpoint: Checkpoint | None = None  # from which it was loaded
    trusts_remote_code = False
    longest_batched = math.inf  # beside a text of more tokens, a score would depend on the batch
    runtime: Route | None = None  # in which `score` runs the backbone, in place of torch
    # Writes the model into a folder, with the id that it is pushed under, in place of `write`.
    saver: Callable[["ModelScorer", Path, str | None], None] | None = None

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        input_format: InputFormat | None = None,
        family: Family | None = None,
    ) -> None:
        self.model, self.tokenizer, self.family = model, tokenizer, family or Family()
        self.format = input_format or detect_format(model, tokenizer)
        self.counts = Counter[str]()  # of the texts so far, for `notes`
        self.summary: dict[str, Any] = getattr(model.config, "training_summary", None) or {}
        self.label_index = _label_index(model, self.format.label)  # the reward's among the last layer's outputs
        config, is_causal = model.config.get_text_config(), _is_causal(model)
        # By this a causal head finds the end of a text.
        self.padding_id: int | None = None if self.family.reads_last_token else getattr(config, "pad_token_id", None)
        self.window = None
        if not self.reads_whole_texts:
            self.window = self.family.most_tokens or window_size(model.base_model, tokenizer)
        end_token = (tokenizer.eos_token or "") if is_causal else ""
        self.reader = TextReader(tokenizer, self.format, self.family, self.window, end_token)
        takes_cache = {"use_cache", "kwargs"} & inspect.signature(model.forward).parameters.keys()
        has_cache = is_causal and takes_cache and getattr(config, "use_cache", False)
        self._no_cache = {"use_cache": False} if has_cache else {}

    def __getstate__(self) -> dict[str, Any]:
        """transformers collects hidden states by hooks that cannot be pickled, and adds them again on demand."""
        with lock_of(self.model.base_model):
            for module in self.model.modules():
                vars(module).pop("_output_capturing_hooks_installed", None)
                for key, hook in list(module._forward_hooks.items()):
                    if getattr(hook, "__name__", "") == "output_capturing_hook":
                        del module._forward_hooks[key]
        # A copy counts its own texts, and takes its own name.
        return {key: value for key, value in vars(self).items() if key != "__name__"} | {"counts": Counter()}

    @property
    def device(self) -> torch.device:
        """Where inputs go. The weights that a device map has offloaded are on none."""
        devices = (weight.device for weight in self.model.parameters() if not weight.is_meta)
        return next(devices, torch.device("cpu"))

    def score_examples(self, examples: Sequence[Example]) -> list[float]:
        # Scoring switches the model's mode and the tokenizer's truncation, which another thread must not see.
        with lock_of(self.model.base_model):
            encoded = self.encode(examples)
            keys = [tokens.numpy().tobytes() for tokens in encoded]
            distinct = dict(zip(keys, encoded, strict=True))
            was_training = self.model.training
            self.model.eval()
            try:
                rewards = self.read(list(distinct.values())).tolist() if distinct else []
            finally:
                self.model.train(was_training)
        if not all(map(math.isfinite, rewards)):
            raise ScorerError(f"The backbone overflowed in {self.model.dtype}. Load it with dtype float32 or bfloat16.")
        by_key = dict(zip(distinct, rewards, strict=True))
        return [by_key[key] for key in keys]

    def encode(self, examples: Iterable[Example], counts: Counter[str] | None = None) -> list[Tensor]:
        """Each text's tokens. What is worth a note is added to `counts`, by default the scorer's own."""
        return self.reader.encode(examples, self.counts if counts is None else counts)

    def read(self, token_ids: Sequence[Tensor]) -> Tensor:
        """The rewards of any number of encoded texts, `[texts]`."""
        return map_batches(self.rewards, token_ids, self.device, self.model.base_model, self.runtime)

    def rewards(self, tokens: Tensor, attention_mask: Tensor, forward: Forward | None = None) -> Tensor:
        """`[batch]`, with gradients, for encoded texts that are padded on the right. `forward` wraps the model."""
        if len(tokens) > 1 and tokens.shape[1] > self.longest_batched:
            rows = zip(tokens, attention_mask, attention_mask.sum(1).tolist(), strict=True)
            return torch.cat([self.rewards(row[None, :end], mask[None, :end], forward) for row, mask, end in rows])
        ids, types = (tokens, {}) if tokens.ndim == 2 else (tokens[..., 0], {"token_type_ids": tokens[..., 1]})
        ends = torch.arange(len(ids), device=ids.device), attention_mask.sum(1) - 1
        with self._padding(ids, ids[ends]) as padding_id:
            ids = ids.masked_fill(attention_mask == 0, padding_id)
            outputs = (forward or self.model)(input_ids=ids, attention_mask=attention_mask, **types, **self._no_cache)
        logits = getattr(outputs, "logits", outputs)
        if not isinstance(logits, Tensor):
            raise InputError(f"{type(self.model).__name__} gives no logits, so it has no plain head. {WAY_ROUND}")
        if logits.ndim == 3 and logits.shape[1] == ids.shape[1]:
            logits = logits[ends[0].to(logits.device), ends[1].to(logits.device)]
        return self.reward_from(logits.reshape(len(tokens), -1))

    def reward_from(self, outputs: Tensor) -> Tensor:
        """The rewards, `[batch]`, that follow from the outputs of the model's last linear layer, `[batch, labels]`."""
        outputs, own = outputs.float(), self.label_index
        if outputs.shape[1] == 1:
            return (outputs[:, 0] - self.family.mean) / self.family.std
        if self.format.label is None:
            raise InputError(f"The model gives {outputs.shape[1]} numbers for a text. Name the reward's with label.")
        if self.model.config.problem_type in ("multi_label_classification", "regression"):
            return outputs[:, own]
        return outputs[:, own] - torch.cat([outputs[:, :own], outputs[:, own + 1 :]], dim=1).logsumexp(1)

    def describe(self) -> str:
        form, family, reader = self.format, self.family, self.reader
        if form.text_pair:
            how = "prompt and response as a pair of texts"
        elif form.as_chat:
            whose = "its own" if reader.markers else "a plain"
            how = f"prompt and response as two turns, through {whose} chat template"
        else:
            how = "prompt and response as one text"
            how += f", followed by {reader.end_token}" if reader.end_token and self.window else ""
            how += "; message lists through its own chat template" if reader.markers else ""
        how += f", with {form.chat_template_kwargs}" if form.chat_template_kwargs else ""
        how += f", as {family.trainer} does" if family.trainer and form.text_pair == family.takes_pairs else ""
        how += "; normalised by its config's mean and std" if (family.mean, family.std) != (0, 1) else ""
        if self.longest_batched < (self.window or 0):
            beyond = f" beyond {self.longest_batched} tokens" if self.longest_batched else ""
            how += f"; one text at a time{beyond}, as its scores depend on the batch"
        return how + ("" if form.label is None else f"; the reward is the log-odds of {form.label}")

    def notes(self) -> list[str]:
        return [f"{count} {kind}" for kind, count in sorted(self.counts.items()) if count]

    @property
    def long_text_count(self) -> int:
        """How many of the texts so far exceeded the window."""
        return self.counts[self.long_texts]

    def cuts_off_difference(self, first: Example, second: Example) -> bool:
        """Equal tokens alone do not show it: a tokenizer may ignore white space, and the model is then immune."""
        one, other = self.encode([first, second], counts := Counter[str]())
        return counts[CUT] > 0 and one.equal(other)

    def record(self, summary: dict[str, Any]) -> None:
        """Keep the settings and figures of the run that made the model, for its card."""
        self.summary = summary

    def write(self, folder: Path, repo_id: str | None) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.format.save(folder)

    def save_pretrained(self, directory: str | os.PathLike[str], *, repo_id: str | None = None) -> None:
        """Write the model, its tokenizer and how it reads a text, in place of any model that is there."""
        with replacing_model(directory) as folder:
            (self.saver or type(self).write)(self, folder, repo_id)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str = "Upload reward model",
    ) -> CommitInfo:
        """Upload all that `save_pretrained` writes, in one commit that also removes an earlier model's files."""
        repo_id = open_repository(api := HfApi(token=token), repo_id, private)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, repo_id=repo_id)
            return upload_model(api, repo_id, folder, files_in(Path(folder)), commit_message=commit_message)

    @contextmanager
    def _padding(self, ids: Tensor, last_ids: Tensor) -> Iterator[int]:
        """A causal head finds each text's end by the padding id. To read the last token, it is lent a spare id."""
        if self.padding_id is not None or not hasattr(self.model, "score"):
            yield self.padding_id or 0
            return
        uses = ids.cpu().flatten().bincount(minlength=self.tokenizer.vocab_size)
        uses[last_ids.cpu()] = ids.numel() + 1
        config = self.model.config.get_text_config()
        own, config.pad_token_id = getattr(config, "pad_token_id", None), int(uses.argmin())
        try:
            yield config.pad_token_id
        finally:
            config.pad_token_id = own


def _is_causal(model: PreTrainedModel) -> bool:
    """transformers names the head of every decoder `score`, and marks causal attention."""
    has_causal_attention = any(getattr(module, "is_causal", False) for module in model.modules())
    return not model.config.is_encoder_decoder and (hasattr(model, "score") or has_causal_attention)


def _label_index(model: PreTrainedModel, label: str | None) -> int:
    if label is None:
        return 0
    indices = {str(name): int(index) for index, name in model.config.id2label.items()}
    matches = [label] if label in indices else [name for name in indices if name.casefold() == label.casefold()]
    if not matches:
        raise InputError(f"it has no label {label!r}; its labels are {', '.join(indices)}.")
    return indices[matches[0]]
