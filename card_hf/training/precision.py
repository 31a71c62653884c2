"""How a backbone in half precision learns, where small updates and small gradients would vanish."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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
    for weight in halved:
        weight.data = weight.data.float()
    with computing_in(model, dtype if halved and not is_all_widened else torch.float32, device):
        yield
    for weight in halved:
        weight.grad = None
        weight.data = weight.data.to(dtype)


@contextmanager
def computing_in(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Autocast around each call of `model`."""
    with ExitStack() as hooks:
        autocast = ExitStack()

        def enter(*_: Any) -> None:
            # Its cache would hold a copy of all the weights.
            autocast.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))

        if dtype != torch.float32:
            hooks.enter_context(model.register_forward_pre_hook(enter))
            hooks.enter_context(model.register_forward_hook(lambda *_: autocast.close(), always_call=True))
        yield


def widen(model: nn.Module) -> None:
    """Weights that learn or are in float16 become float32. FSDP follows this, and the optimiser keeps hold of them."""

    def widened(tensor: Tensor) -> Tensor:
        is_widened = isinstance(tensor, nn.Parameter) and (tensor.requires_grad or tensor.dtype == torch.float16)
        return tensor.float() if is_widened else tensor

    model._apply(widened)
