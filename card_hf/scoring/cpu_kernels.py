"""Faster linear layers for scoring in float32 on an AMD processor.

torch sends them to MKL, which runs at half of oneDNN's rate on an AMD processor with AVX-512. torch ships both.
On Intel's, or without AVX-512, MKL is the faster one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# oneDNN compiles and keeps a kernel for each shape, so a server's memory would grow with every new length of text.
ROW_STEP, MOST_ROWS = 16, 512


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = inputs.flatten(end_dim=-2)
    parts = functional.pad(rows, (0, 0, 0, -len(rows) % ROW_STEP)).split(MOST_ROWS)
    outputs = [functional.linear(part.to_mkldnn(), weight, bias).to_dense() for part in parts]
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return joined[: len(rows)].view(*inputs.shape[:-1], -1)


def _is_plain(tensor: Tensor | None) -> bool:
    """Subclasses, such as sharded and quantised weights, have their own products."""
    return tensor is None or (
        type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 and tensor.is_cpu
    )


class _LinearByOneDnn(TorchFunctionMode):
    """A mode belongs to its thread and leaves the model as it is, so a caller may train or save it meanwhile."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A compiled model has chosen its kernels already.
        is_linear = function is functional.linear and not kwargs and not torch.compiler.is_compiling()
        if is_linear and all(map(_is_plain, args)) and args[0].shape[:-1].numel() >= 2 * ROW_STEP:
            return _linear(*args)
        return function(*args, **kwargs or {})


def _is_amd_with_avx512() -> bool:
    # Only AMD has SSE4a. An older torch cannot tell, and keeps its kernels.
    is_amd = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fast_linear_layers(device: torch.device) -> AbstractContextManager[Any]:
    """For passes without gradients. `torch.backends.mkldnn.enabled = False` turns it off."""
    backends = torch.backends
    has_choice = backends.mkl.is_available() and backends.mkldnn.is_available() and backends.mkldnn.enabled
    is_wanted = device.type == "cpu" and _is_amd_with_avx512() and not torch.is_autocast_enabled("cpu")
    return _LinearByOneDnn() if has_choice and is_wanted else nullcontext()
