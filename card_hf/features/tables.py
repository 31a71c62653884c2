"""Tables with a row for each text, which may be too large for memory or for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from card_hf.data.spool import scratch_tensor

ROWS_PER_CHUNK = 8192
ROWS_FOR_STANDARDIZATION = 16384


@torch.no_grad()
def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, device: torch.device) -> Tensor:
    """`function` of `[rows, width]`, gathered on the CPU."""
    outputs = scratch_tensor(len(rows), function(rows[:1].to(device)).shape[1])
    for chunk, target in zip(rows.split(ROWS_PER_CHUNK), outputs.split(ROWS_PER_CHUNK), strict=True):
        target.copy_(function(chunk.to(device)))
    return outputs


def spaced_sample(positions: Tensor) -> Tensor:
    """Enough of `positions` to standardise by."""
    return positions[:: 1 + len(positions) // ROWS_FOR_STANDARDIZATION]
