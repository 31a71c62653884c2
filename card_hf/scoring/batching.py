"""Which texts a model reads together: those of similar length, or in a tree those that start alike."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from card_hf.errors import InputError
from card_hf.model.windows import tokens_per_batch
from card_hf.scoring.prefixes import TreeReader
from card_hf.scoring.tree import sorted_by_start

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
    if not reader.attends_in_blocks:
        return _trees(texts, budget, DOUBLING_HIDDEN_SIZES * reader.hidden_size)
    return _trees(texts, budget, CPU_DOUBLING_WIDTH if device.type == "cpu" else math.inf)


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


def _trees(texts: Sequence[Tensor], budget: int, doubling_width: float) -> Iterator[tuple[list[int], int]]:
    """Each tree ends where it wastes least for each new token: on the call, on its width and on a prefix read again."""
    rows, start = list(sorted_by_start(texts)), 0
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
