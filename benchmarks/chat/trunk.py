"""A chat model whose frozen lower layers read each text once, which is what fits this benchmark onto a CPU."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedModel

TOP_LAYERS = 2
TOKENS_PER_PASS = 512

Ids = tuple[int, ...]


class CachedTrunk(nn.Module):
    """Stands where the embeddings of a model's top layers would, and gives what its lower layers make of the ids."""

    def __init__(self, lower: PreTrainedModel, folder: Path) -> None:
        super().__init__()
        # In a tuple, so that it is no part of the model that is trained, hashed and saved.
        self._lower = (lower.eval(),)
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def __deepcopy__(self, memo: dict[int, object]) -> "CachedTrunk":
        return self

    def forward(self, input_ids: Tensor) -> Tensor:
        is_text = input_ids != self._lower[0].config.pad_token_id
        lengths = input_ids.shape[1] - is_text.flip(1).int().argmax(1)
        texts = [tuple(row[:length].tolist()) for row, length in zip(input_ids, lengths, strict=True)]
        self.prefetch(texts)
        states = pad_sequence([torch.from_numpy(np.load(self._path(text))) for text in texts], batch_first=True)
        return nn.functional.pad(states, (0, 0, 0, input_ids.shape[1] - states.shape[1]))

    @torch.no_grad()
    def prefetch(self, texts: Iterable[Ids]) -> None:
        """Texts that start alike go through one pass as a tree, in which each token attends to its ancestors."""
        for nodes, paths in _trees(sorted(text for text in set(texts) if not self._path(text).exists())):
            tokens, depths = torch.tensor([(token, depth) for _, token, depth in nodes]).T
            sees = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
            for way in map(torch.tensor, paths.values()):
                sees[way[:, None], way] = True
            inputs = {"attention_mask": sees.tril()[None, None], "position_ids": depths[None], "use_cache": False}
            states = self._lower[0](tokens[None], **inputs).last_hidden_state[0]
            for text, path in paths.items():
                partial = self._path(text).with_suffix(".partial.npy")
                np.save(partial, states[path].numpy())
                partial.replace(self._path(text))

    def _path(self, text: Ids) -> Path:
        return self.folder / f"{hashlib.sha256(repr(text).encode()).hexdigest()[:32]}.npy"


def _trees(texts: list[Ids]) -> Iterator[tuple[dict[tuple[int, int, int], int], dict[Ids, list[int]]]]:
    """Each tree's nodes as (parent, token, depth), and each text's way through them."""
    nodes: dict[tuple[int, int, int], int] = {}
    paths: dict[Ids, list[int]] = {}
    for text in texts:
        path = paths[text] = []
        for depth, token in enumerate(text):
            path.append(nodes.setdefault((path[-1] if path else -1, token, depth), len(nodes)))
        if len(nodes) >= TOKENS_PER_PASS or text is texts[-1]:
            yield nodes, paths
            nodes, paths = {}, {}


def top_layers(model_id: str, cache: Path) -> PreTrainedModel:
    """A sequence classifier with a new head, which gives the whole model's scores and holds its top layers alone."""
    model = AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=1, dtype=torch.float32)
    lower = copy.deepcopy(model.model)
    lower.layers, lower.norm = lower.layers[:-TOP_LAYERS], nn.Identity()
    model.model.layers = model.model.layers[-TOP_LAYERS:]
    model.model.embed_tokens = CachedTrunk(lower, cache)
    model.config.use_cache = False
    return model


def whole_model(top: PreTrainedModel, model_id: str) -> PreTrainedModel:
    """The stock model that `top` stands for."""
    model = AutoModelForSequenceClassification.from_pretrained(model_id, num_labels=1, dtype=torch.float32)
    model.model.layers[-TOP_LAYERS:].load_state_dict(top.model.layers.state_dict())
    model.model.norm, model.score = top.model.norm, top.score
    return model.eval()
