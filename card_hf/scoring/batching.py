"""Run a model on texts in batches: those of similar length together, or in a tree those that start alike."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from card_hf.data.spool import Selection, TokenSpool, chunks
from card_hf.errors import SMALLER_WEIGHTS, InputError, is_out_of_memory
from card_hf.model.windows import tokens_per_batch
from card_hf.scoring.cpu_kernels import fast_linear_layers
from card_hf.scoring.rerouting import Route, rerouted
from card_hf.scoring.tree import TreeReader, sorted_by_start, tree_reader

# A tree must hold a prompt with all of its responses, which is worth more than fitting the processor's cache.
CPU_TOKENS_PER_TREE = 4096
# The width of a row at which a token costs twice as much: on a CPU, and in hidden sizes if attention spans the row.
CPU_DOUBLING_WIDTH, DOUBLING_HIDDEN_SIZES = 16384, 3
# As a share of a batch's budget. More padding costs more than another call of the model does, in torch and outside it.
MOST_PADDING, MOST_EXPORTED_PADDING = 1 / 16, 1 / 64
# What that call costs, as a share of the budget, when a tree could be cut.
CALL = 1 / 128
# The head gets a tree's states with a row for each text. That table may have this many times the budget.
MOST_HELD = 8
# Room for the tokens that a CARD model puts around each text.
BOUNDARY_TOKENS = 2
Result = TypeVar("Result")


def limit_batches(backbone: PreTrainedModel, max_batch_tokens: int | None) -> None:
    """From now on it reads at most this many tokens at once, or else one text. A saved model has no limit."""
    if max_batch_tokens is not None:
        if max_batch_tokens < 1:
            raise InputError(f"max_batch_tokens must be positive, not {max_batch_tokens}.")
        backbone.max_batch_tokens = max_batch_tokens


def budget_for(backbone: PreTrainedModel | None, device: torch.device, reader: TreeReader | None) -> int:
    default = CPU_TOKENS_PER_TREE if reader and device.type == "cpu" else None
    return tokens_per_batch(device, getattr(backbone, "max_batch_tokens", default))


def plan_batches(
    texts: Sequence[Tensor],
    budget: int,
    device: torch.device,
    reader: TreeReader | None = None,
    *,
    is_exported: bool = False,
) -> Iterator[tuple[list[int], int]]:
    """Each batch's positions among the `texts`, and how many tokens the model computes for it."""
    if reader is None:
        return _padded(texts, budget, budget * (MOST_EXPORTED_PADDING if is_exported else MOST_PADDING))
    rows = list(sorted_by_start(texts, reader.is_causal))
    if not reader.attends_in_blocks:
        return _trees(rows, budget, DOUBLING_HIDDEN_SIZES * reader.hidden_size)
    return _trees(rows, budget, CPU_DOUBLING_WIDTH if device.type == "cpu" else math.inf)


def _padded(texts: Sequence[Tensor], budget: int, most_padding: float) -> Iterator[tuple[list[int], int]]:
    """The longest come first, so a lack of memory shows at once."""
    lengths = [len(ids) for ids in texts]
    batch: list[int] = []
    padding = 0
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        width = lengths[batch[0] if batch else position]
        padding += width - lengths[position]
        if batch and ((len(batch) + 1) * max(width + BOUNDARY_TOKENS, 16) > budget or padding > most_padding):
            yield batch, len(batch) * width
            batch, padding = [], 0
        batch.append(position)
    if batch:
        yield batch, len(batch) * lengths[batch[0]]


def _trees(rows: list[tuple[int, int, int]], budget: int, doubling_width: float) -> Iterator[tuple[list[int], int]]:
    """Each tree ends where it wastes least for each new token: on the call, on its width and on a prefix read again."""
    start = 0
    while start < len(rows):
        _, longest, repeated = rows[start]
        best, width = (math.inf, start + 1, longest), repeated
        for end in range(start + 1, len(rows) + 1):
            _, length, shared = rows[end - 1]
            width, longest = width + length - shared, max(longest, length)
            count = end - start
            if count > 1 and (width + count * BOUNDARY_TOKENS > budget or count * longest > MOST_HELD * budget):
                break
            waste = CALL * budget + width**2 / doubling_width + (rows[end][2] if end < len(rows) else 0)
            best = min(best, (waste / max(width - repeated, 1), end, width))
        yield [position for position, _, _ in rows[start : best[1]]], best[2]
        start = best[1]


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
    # An accelerator loses less to padding than to many small blocks of attention.
    takes_encoders = device.type == "cpu" and runtime is None
    reader = tree_reader(backbone, takes_encoders=takes_encoders) if token_ids[0].ndim == 1 else None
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
