"""Tables with a row for each text, which may be too large for memory or for the device."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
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


def save_atomically(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """A killed run or a power failure leaves no half of the file under its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        # safetensors would ignore the umask.
        partial.touch()
        mode = partial.stat().st_mode
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
