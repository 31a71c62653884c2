"""Work that the processes split, and whose results each of them gets. All must make the same calls."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor
from transformers import PreTrainedModel

from card_hf.data.examples import Example
from card_hf.data.messages import Text
from card_hf.data.spool import Selection, TokenSpool, chunks
from card_hf.scoring.batching import map_batches
from card_hf.scoring.model_scorer import ModelScorer
from card_hf.scoring.scorer import ScoringFunction
from card_hf.scoring.tree import tree_reader

Item = TypeVar("Item")


def own_share(sizes: Sequence[int]) -> range:
    """This process's stretch of items with these sizes. Neighbours stay together, as they may share a prefix."""
    state, weights = PartialState(), np.maximum(sizes, 1)
    middles = (weights.cumsum() - weights / 2) * state.num_processes / weights.sum()
    return range(*middles.searchsorted([state.process_index, state.process_index + 1]))


def once(function: Callable[[], Item]) -> Item:
    """The main process computes it for all, with the threads of those that wait."""
    state, threads = PartialState(), torch.get_num_threads()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if state.num_processes > 1 else 1
    torch.set_num_threads(threads * neighbours)
    try:
        found = function() if state.is_main_process else None
    finally:
        torch.set_num_threads(threads)
    shared: Item = broadcast_object_list([found])[0]
    return shared


def map_items(
    function: Callable[[list[Item]], Iterable[Any]], items: Iterable[Item], characters: Callable[[Item], int]
) -> Iterator[Any]:
    """`function`'s result for each item, in order. The processes meet after each chunk, so none waits long."""
    for chunk in chunks(items, characters):
        own = [chunk[place] for place in own_share(list(map(characters, chunk)))]
        yield from gather_object(list(function(own)) if own else [])


def encode_examples(scorer: ModelScorer, examples: Sequence[Example]) -> Sequence[Tensor]:
    """The scorer's tokens for each. Its notes count the texts of all processes."""
    counts = Counter[str]()

    def encode(part: list[Example]) -> list[Any]:
        return [tokens.numpy() for tokens in scorer.encode(part, counts)]

    encoded = TokenSpool(map_items(encode, examples, lambda each: each.characters))
    scorer.counts += sum(gather_object([counts]), Counter[str]())
    return encoded


def reading_order(token_ids: Sequence[Tensor], rows: Iterable[int], backbone: PreTrainedModel | None) -> list[int]:
    """Texts that start alike side by side if the backbone gains by it, and else the longest first."""
    if tree_reader(backbone):
        # A byte of every fourth token tells prompts apart, and keeps a million keys small.
        return sorted(rows, key=lambda row: token_ids[row][::4].byte().numpy().tobytes())
    return sorted(rows, key=lambda row: -len(token_ids[row]))


def map_texts(
    function: Callable[[Tensor, Tensor], Tensor],
    token_ids: Sequence[Tensor],
    device: torch.device,
    backbone: PreTrainedModel | None,
) -> Tensor:
    """One row of `function`'s output for each text, in the texts' order."""
    order = reading_order(token_ids, range(len(token_ids)), backbone)
    own = [order[place] for place in own_share([len(token_ids[row]) for row in order])]
    parts = gather_object([map_batches(function, Selection(token_ids, own), device, backbone)] if own else [])
    return torch.cat(parts)[torch.tensor(order).argsort()]


def shared_scoring(score: ScoringFunction) -> ScoringFunction:
    def shared(prompts: Sequence[Text], responses: Sequence[Text]) -> list[float]:
        order = sorted(range(len(prompts)), key=lambda row: str(prompts[row]))
        found = map_items(
            lambda rows: score([prompts[row] for row in rows], [responses[row] for row in rows]),
            order,
            lambda row: len(str(prompts[row])) + len(str(responses[row])),
        )
        return [reward for _, reward in sorted(zip(order, found, strict=True))]

    return shared
