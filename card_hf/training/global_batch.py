"""A statistic of the batch of all processes, with the gradient that a single process would get."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllGather(torch.autograd.Function):
    """torch's own differentiable all_gather is deprecated."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, local)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process computes the same loss, so the sum over processes is a product. DDP then divides by it.
        return gradient.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()


def gathered(rows: Tensor) -> Tensor:
    """The rows of all processes, each of which must have equally many."""
    found: Tensor = _AllGather.apply(rows.contiguous()) if dist.is_initialized() else rows
    return found
