"""A BERT whose frozen lower layers read each text once, which is what fits these benchmarks onto a CPU."""

import copy
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from card_hf import Example
from card_hf.scoring.batching import budget_for, pad, plan_batches
from card_hf.scoring.model_scorer import ModelScorer

Ids = tuple[int, ...]


class CachedTrunk(nn.Module):
    """Stands where the embeddings of a model's top layers would, and gives what its lower layers make of the ids."""

    def __init__(self, lower: PreTrainedModel, folder: Path) -> None:
        super().__init__()
        # In a tuple, so that it is no part of the model that is trained, hashed and saved.
        self._lower = (lower.eval(),)
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def word_embeddings(self) -> nn.Module:
        """BERT's `get_input_embeddings` looks here."""
        return self._lower[0].get_input_embeddings()

    def __deepcopy__(self, memo: dict[int, object]) -> "CachedTrunk":
        return self

    def forward(self, input_ids: Tensor, **_: object) -> Tensor:
        is_text = input_ids != self._lower[0].config.pad_token_id
        lengths = input_ids.shape[1] - is_text.flip(1).int().argmax(1)
        texts = [tuple(row[:length].tolist()) for row, length in zip(input_ids, lengths, strict=True)]
        self.prefetch(texts)
        states = pad_sequence([torch.from_numpy(np.load(self._path(text))) for text in texts], batch_first=True)
        return nn.functional.pad(states, (0, 0, 0, input_ids.shape[1] - states.shape[1]))

    @torch.no_grad()
    def prefetch(self, texts: Iterable[Ids]) -> None:
        missing = sorted(text for text in set(texts) if not self._path(text).exists())
        for text, states in self._read(missing):
            partial = self._path(text).with_suffix(f".{os.getpid()}.npy")
            np.save(partial, states.numpy())
            partial.replace(self._path(text))

    def _read(self, texts: list[Ids]) -> Iterator[tuple[Ids, Tensor]]:
        lower, token_ids = self._lower[0], list(map(torch.tensor, texts))
        for batch, _ in plan_batches(token_ids, budget_for(lower, lower.device, None), lower.device):
            inputs = dict(zip(("input_ids", "attention_mask"), pad([token_ids[row] for row in batch]), strict=True))
            states = lower(**inputs).last_hidden_state
            yield from ((texts[row], own[: len(texts[row])]) for row, own in zip(batch, states, strict=True))

    def _path(self, text: Ids) -> Path:
        return self.folder / f"{hashlib.sha256(repr(text).encode()).hexdigest()[:32]}.npy"


def top_layer(model_id: str, cache: Path, **config: int) -> PreTrainedModel:
    """A sequence classifier with a new head, which gives the whole model's scores and holds its top layer alone."""
    model = AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=1, dtype=torch.float32, **config)
    model.config.use_cache = False
    top, lower = model.base_model, copy.deepcopy(model.base_model)
    lower.encoder.layer, top.encoder.layer = lower.encoder.layer[:-1], top.encoder.layer[-1:]
    top.embeddings = CachedTrunk(lower, cache)
    return model


class TopScorer(ModelScorer):
    """Hands the lower layers all new texts at once, so that they can sort them by length."""

    def encode(self, examples: Iterable[Example], counts: Counter[str] | None = None) -> list[Tensor]:
        token_ids = super().encode(examples, counts)
        self.model.base_model.embeddings.prefetch(tuple(ids.tolist()) for ids in token_ids)
        return token_ids
