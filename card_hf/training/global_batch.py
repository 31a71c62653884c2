"""Make several processes compute the loss of one batch, exactly as a single process would."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler

FILLER = -1


class FilledSampler(Sampler[int]):
    """Every row once an epoch, then `FILLER` until all processes have a full last batch.

    Accelerate would fill that batch with rows from the start of the epoch, which would count twice.
    """

    def __init__(self, size: int, multiple: int, seed: int | None) -> None:
        self.size = size
        self.filler_count = -size % multiple
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size + self.filler_count

    def __iter__(self) -> Iterator[int]:
        if self.seed is None:
            yield from range(self.size)
        else:
            generator = torch.Generator().manual_seed(self.seed * 100_003 + self.epoch)
            yield from torch.randperm(self.size, generator=generator).tolist()
        yield from [FILLER] * self.filler_count


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, local)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process computes the same loss, so the sum over processes is a product. DDP then divides by it.
        return gradient.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()


def gather_rows(is_real: Tensor, *columns: Tensor) -> list[Tensor]:
    """Each column over all processes, without filler rows, and with its gradient intact."""
    if not dist.is_initialized():
        return [column[is_real] for column in columns]
    keep = _AllGather.apply(is_real.long()).bool()
    return [_AllGather.apply(column.contiguous())[keep] for column in columns]
