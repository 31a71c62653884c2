"""How a backbone in half precision learns, where small updates and small gradients would vanish."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from card_hf.training.sharding import wants_fsdp


def scales_loss(dtype: torch.dtype, device: torch.device) -> bool:
    """float16 needs loss scaling, which `Trainer` has on CUDA."""
    return dtype == torch.float16 and device.type == "cuda"


@contextmanager
def learning_precision(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Hold the weights that learn in float32, and round them to `dtype` once, at the end.

    The model still computes in `dtype`, unless that is float16 without loss scaling.
    """
    is_all_widened = dtype == torch.float16 and not scales_loss(dtype, device)
    halved = [each for each in model.parameters() if each.dtype == dtype != torch.float32]
    halved = [weight for weight in halved if weight.requires_grad or is_all_widened]
    # A whole model in float32 may not fit one device, so under FSDP that waits for `widen_shards`.
    for weight in () if wants_fsdp() else halved:
        weight.data = weight.data.float()
    with ExitStack() as hooks:
        if halved and not is_all_widened:
            # Around this model alone. `Trainer`'s mixed precision would, under FSDP, round the heads' weights too.
            autocast = ExitStack()

            def enter(*_: Any) -> None:
                # Its cache would hold a copy of all the weights.
                autocast.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))

            hooks.enter_context(model.register_forward_pre_hook(enter))
            hooks.enter_context(model.register_forward_hook(lambda *_: autocast.close(), always_call=True))
        yield
    for weight in halved:
        weight.grad = None
        weight.data = weight.data.to(dtype)


def widen_shards(model: nn.Module) -> None:
    """FSDP follows this conversion of its weights, and the optimiser keeps hold of them."""
    model._apply(lambda tensor: tensor.float() if isinstance(tensor, nn.Parameter) and tensor.requires_grad else tensor)
