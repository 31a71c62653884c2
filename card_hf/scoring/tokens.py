"""From texts to batches of token ids."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.spool import Selection, TokenSpool, chunks
from card_hf.errors import SMALLER_WEIGHTS, InputError, is_out_of_memory
from card_hf.scoring.batching import budget_for, limit_batches, plan_batches
from card_hf.scoring.cpu_kernels import fast_linear_layers
from card_hf.scoring.prefixes import tree_reader
from card_hf.scoring.rerouting import Route, rerouted

Result = TypeVar("Result")


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> Sequence[Tensor]:
    """Each text's ids, whole and without boundary tokens: the model adds its own."""
    options = {"add_special_tokens": False, "truncation": False, "verbose": False, "return_attention_mask": False}
    return TokenSpool(ids for chunk in chunks(texts, len) for ids in tokenizer(chunk, **options)["input_ids"])


def pad(token_ids: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, padded on the right."""
    input_ids = pad_sequence(list(token_ids), batch_first=True).long()
    lengths = torch.tensor([len(ids) for ids in token_ids])
    return input_ids, (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()


def until_it_fits(attempt: Callable[[], Result], shrink: Callable[[], bool]) -> Result:
    """Repeat an `attempt` that runs out of memory, for as long as `shrink` can make it smaller."""
    while True:
        try:
            return attempt()
        except Exception as error:
            if not (is_out_of_memory(error) and shrink()):
                raise


@torch.no_grad()
def map_batches(
    function: Callable[[Tensor, Tensor], Tensor],
    token_ids: Sequence[Tensor],
    device: torch.device,
    backbone: PreTrainedModel | None = None,
    runtime: Route | None = None,
) -> Tensor:
    """One row of `function(input_ids, attention_mask)` for each text, on the CPU and in the texts' own order.

    Given the `backbone` that `function` calls, that reads a prefix of several texts once if it can, and it runs in
    `runtime` if there is one. A batch that does not fit in memory is split, and later ones stay smaller.
    """
    reader = tree_reader(backbone) if token_ids[0].ndim == 1 else None
    reader = replace(reader, attends_in_blocks=False) if reader and runtime else reader
    budget, order, outputs = budget_for(backbone, device, reader), list[int](), []
    texts = tokens = 0  # of the latest batch

    def read_the_rest() -> None:
        nonlocal texts, tokens
        rest = sorted(set(range(len(token_ids))).difference(order))
        for places, size in plan_batches(Selection(token_ids, rest), budget, device, reader, is_exported=bool(runtime)):
            texts, tokens, batch = len(places), size, [rest[place] for place in places]
            with fast_linear_layers(device):
                outputs.append(function(*(part.to(device) for part in pad([token_ids[row] for row in batch]))))
            order.extend(batch)

    def shrink() -> bool:
        nonlocal budget
        if texts == 1:
            raise InputError(f"Ran out of memory on one text of {tokens} tokens. {SMALLER_WEIGHTS}")
        budget = max(min(budget, tokens) // 2, 1)
        if backbone is not None:
            limit_batches(backbone, budget)
        return texts > 1

    with ExitStack() as routes:
        for route in (runtime, reader):
            if route is not None and backbone is not None:
                routes.enter_context(rerouted(backbone, route))
        until_it_fits(read_the_rest, shrink)
    return torch.cat(outputs).cpu()[torch.tensor(order).argsort()]
