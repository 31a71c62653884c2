"""A model whose frozen lower layers read each text once, which is what fits these benchmarks onto a CPU."""

import copy
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from card_hf.scoring.batching import budget_for, pad, plan_batches
from card_hf.scoring.tree import tree_reader

TOP_LAYERS = 2
# By model type: the backbone's embeddings, its list of layers, and its final norm.
PARTS = {
    "llama": ("embed_tokens", "layers", "norm"),
    "gpt2": ("wte", "h", "ln_f"),
    "bert": ("embeddings", "encoder.layer", None),
}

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
        self._ends, self._width = (torch.arange(len(lengths)), lengths - 1), input_ids.shape[1]
        texts = [tuple(row[:length].tolist()) for row, length in zip(input_ids, lengths, strict=True)]
        self.prefetch(texts)
        states = pad_sequence([torch.from_numpy(np.load(self._path(text))) for text in texts], batch_first=True)
        return nn.functional.pad(states, (0, 0, 0, input_ids.shape[1] - states.shape[1]))

    def keep_ends(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """A causal head reads each text's last token alone, so the last MLP may skip the others."""
        return inputs[0][self._ends]

    def restore_width(self, _: nn.Module, __: object, ends: Tensor) -> Tensor:
        return ends.new_zeros(len(ends), self._width, ends.shape[1]).index_put(self._ends, ends)

    @torch.no_grad()
    def prefetch(self, texts: Iterable[Ids]) -> None:
        # An end token that is also the padding token is never read.
        texts = (text[:-1] if text[-1] == self._lower[0].config.pad_token_id else text for text in texts)
        missing = sorted(text for text in set(texts) if not self._path(text).exists())
        for text, states in self._read(missing):
            partial = self._path(text).with_suffix(f".{os.getpid()}.npy")
            np.save(partial, states.numpy())
            partial.replace(self._path(text))

    def _read(self, texts: list[Ids]) -> Iterator[tuple[Ids, Tensor]]:
        lower, token_ids = self._lower[0], list(map(torch.tensor, texts))
        reader = tree_reader(lower)
        for batch, _ in plan_batches(token_ids, budget_for(lower, lower.device, reader), lower.device, reader):
            inputs = dict(zip(("input_ids", "attention_mask"), pad([token_ids[row] for row in batch]), strict=True))
            states = (reader(lower, inputs) if reader else lower(**inputs)).last_hidden_state
            yield from ((texts[row], own[: len(texts[row])]) for row, own in zip(batch, states, strict=True))

    def _path(self, text: Ids) -> Path:
        return self.folder / f"{hashlib.sha256(repr(text).encode()).hexdigest()[:32]}.npy"


def top_layers(model_id: str, cache: Path, count: int = TOP_LAYERS, **config: int) -> PreTrainedModel:
    """A sequence classifier with a new head, which gives the whole model's scores and holds its top layers alone."""
    model = AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=1, dtype=torch.float32, **config)
    top, (embeddings, layers, norm) = model.base_model, PARTS[model.config.model_type]
    if model.config.model_type == "gpt2":
        # It has no padding token, so a rare one stands in.
        model.config.pad_token_id = model.config.vocab_size - 2
    model.config.use_cache = False
    lower = copy.deepcopy(top)
    lower.set_submodule(layers, lower.get_submodule(layers)[:-count])
    top.set_submodule(layers, top.get_submodule(layers)[-count:])
    top.set_submodule(embeddings, trunk := CachedTrunk(lower, cache))
    if norm is not None:
        lower.set_submodule(norm, nn.Identity())
        top.get_submodule(layers)[-1].mlp.register_forward_pre_hook(trunk.keep_ends)
        top.get_submodule(layers)[-1].mlp.register_forward_hook(trunk.restore_width)
    if model.config.model_type == "gpt2":
        # The lower layers have added the positions.
        top.wpe.requires_grad_(False).weight.zero_()
    return model


def trunk_of(model: PreTrainedModel) -> CachedTrunk:
    return next(module for module in model.modules() if isinstance(module, CachedTrunk))


def whole_model(top: PreTrainedModel, model_id: str) -> PreTrainedModel:
    """The stock model that `top` stands for."""
    model = AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=1, dtype=torch.float32)
    model.model.layers[-TOP_LAYERS:].load_state_dict(top.model.layers.state_dict())
    model.model.norm, model.score = top.model.norm, top.score
    return model.eval()
