"""An accelerator that computes on the CPU, and refuses what CUDA refuses. It shows faults, and nothing about speed.

It cannot be taken out of a process again, so `python -m tests.devices.simulated` starts pytest with it.
"""

import os
import sys

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NAME = "simulated"
# MPS has none.
HAS_FLOAT64 = "SIMULATED_WITHOUT_FLOAT64" not in os.environ
# CUDA takes indices from the CPU too, and copies between any two devices.
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=f"{NAME}:0", **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return compute(operator, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def __deepcopy__(self, memo):
        copy = OnDevice(self.host.clone()).requires_grad_(self.requires_grad)
        vars(copy).update(vars(self), host=copy.host)
        return copy

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def numpy(self, **_):
        raise TypeError("A tensor on a device has no NumPy view.")


def on_host(tree):
    return _pytree.tree_map_only(OnDevice, lambda tensor: tensor.host, tree)


def is_simulated(device):
    return torch.device(device).type == NAME


def compute(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    target = kwargs.get("device")
    stays = bool(there) if target is None else is_simulated(target)
    if name == "copy_":
        stays = isinstance(args[0], OnDevice)
    elif there:
        checked = args[:1] + args[2:3] if name in INDEXING else tensors
        if any(isinstance(each, torch.Tensor) and each.ndim and not isinstance(each, OnDevice) for each in checked):
            raise RuntimeError(f"{name} got tensors on two devices.")
    if stays and kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} got a generator of the CPU.")
    if stays and target is not None:
        kwargs = kwargs | {"device": "cpu"}
    result = operator(*on_host(args), **on_host(kwargs))
    if (
        stays
        and not HAS_FLOAT64
        and any(getattr(each, "dtype", None) == torch.float64 for each in _pytree.tree_leaves(result))
    ):
        raise TypeError("This device has no float64.")
    changed = there if operator._schema.is_mutable else {}
    wrap = lambda host: changed[id(host)] if id(host) in changed else OnDevice(host)  # noqa: E731
    return _pytree.tree_map_only(torch.Tensor, wrap, result) if stays else result


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return compute(operator, args, kwargs or {})


class Literals(TorchFunctionMode):
    """torch turns Python's lists and numbers into tensors below the dispatcher, so they go by way of the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, first = kwargs or {}, args[0] if args else None
        if function is torch.Tensor.new_tensor and isinstance(first, OnDevice):
            return OnDevice(first.host.new_tensor(*args[1:], **kwargs))
        is_literal = function in (torch.tensor, torch.as_tensor) and not isinstance(first, torch.Tensor)
        if is_literal and is_simulated(kwargs.get("device") or "cpu"):
            return OnDevice(function(*args, **kwargs | {"device": "cpu"}))
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(first, OnDevice):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in parts)
            values = [each if torch.is_tensor(each) else OnDevice(first.host.new_tensor(each)) for each in args[2:]]
            args = (first, index, *values)
        if function is torch.Tensor.pin_memory:
            if isinstance(first, OnDevice):
                raise RuntimeError("Only a tensor on the CPU can be pinned.")
            return first
        return function(*args, **kwargs)


class Backend(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = empty_cache = staticmethod(lambda *_: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
    torch.accelerator.empty_cache = lambda: None
    for name, allocate in {"empty.memory_format": torch.empty, "empty_strided": torch.empty_strided}.items():
        torch.library.impl(
            f"aten::{name}",
            "PrivateUse1",
            lambda *shape, dtype=None, allocate=allocate, **_: OnDevice(allocate(*shape, dtype=dtype)),
        )
    # The modes hold in this thread only.
    torch.autograd.set_multithreading_enabled(False)
    Operators().__enter__()
    Literals().__enter__()
    save, save_file = torch.save, safetensors.torch.save_file
    torch.save = lambda tree, *args, **kwargs: save(on_host(tree), *args, **kwargs)
    safetensors.torch.save_file = lambda tree, *args, **kwargs: save_file(on_host(dict(tree)), *args, **kwargs)


if __name__ == "__main__":
    install()
    import pytest

    sys.exit(pytest.main(sys.argv[1:]))
