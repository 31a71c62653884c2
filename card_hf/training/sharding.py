"""Several processes, and what becomes of an FSDP or DeepSpeed config. Only a backbone that learns is sharded."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import nn
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from card_hf.data.spool import Spool
from card_hf.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


def wants_fsdp() -> bool:
    return bool(parse_flag_from_env("ACCELERATE_USE_FSDP"))


def sharding(*, is_on: bool) -> AbstractContextManager[None]:
    """`accelerate launch` hands its config to each new trainer through the environment."""
    hidden: AbstractContextManager[None] = patch_environment(
        accelerate_use_fsdp=str(is_on and wants_fsdp()).lower(), accelerate_use_deepspeed="false"
    )
    return hidden


def join_processes(use_cpu: bool, timeout: int = 1800) -> torch.device:
    """Set up this process as the trainers will, under `accelerate launch` or alone, and return its device."""
    with sharding(is_on=False):
        if use_cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # `TrainingArguments` passes the timeout on only for accelerators.
            PartialState(cpu=True, timeout=timedelta(seconds=timeout))
        device: torch.device = TrainingArguments(use_cpu=use_cpu, ddp_timeout=timeout, report_to="none").device
    return device


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """transformers may download a kernel when a layer first runs, unless the user has said otherwise."""
    with patch_environment(use_hub_kernels=os.environ.get("USE_HUB_KERNELS", "NO")):
        yield


def check_launch_config(*, tunes_backbone: bool) -> None:
    """Refuse at the start what would fail after the features are computed."""
    remedy = "See recipes/accelerate_configs/fsdp.yaml."
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        if os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") not in ("0", "1", "2"):
            raise InputError(f"card_hf shards a backbone with FSDP, not with DeepSpeed. {remedy}")
        warnings.warn(f"DeepSpeed is not used: the processes run as DDP, and shard nothing. {remedy}", stacklevel=1)
    if not wants_fsdp():
        return
    if parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        raise InputError(f"Every process reads texts, so fsdp_cpu_ram_efficient_loading must be false. {remedy}")
    if tunes_backbone and os.environ.get("FSDP_VERSION") != "2":
        raise InputError(f"Tuning a backbone needs fsdp_version 2. {remedy}")
    if tunes_backbone and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        raise InputError("FSDP's mixed_precision would round the heads too. Set it to no, and pass dtype bfloat16.")


@contextmanager
def whole_state_dict(accelerator: Accelerator) -> Iterator[None]:
    """Under a config that shards its checkpoints, `Trainer.save_model` would write nothing, and not say so."""
    plugin = accelerator.state.fsdp_plugin
    own, plugin.state_dict_type = plugin.state_dict_type, StateDictType.FULL_STATE_DICT
    try:
        yield
    finally:
        plugin.state_dict_type = own


def sharing_weights(module: Module) -> Module:
    """A copy with modules of its own around the same parameters and buffers."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


@contextmanager
def stand_in(model: Module) -> Iterator[Module]:
    """A copy for FSDP to take apart. `model` holds no weights meanwhile, and then gets the trained ones."""
    memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
    # A scorer lends the model's config a padding id for the length of a call.
    memo |= {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
    weights = {id(weight): weight for weight in model.parameters()}
    memo |= {key: nn.Parameter(weight.data, weight.requires_grad) for key, weight in weights.items()}
    twin = copy.deepcopy(model, memo)
    originals = {id(memo[key]): weight for key, weight in weights.items()}
    places = {
        originals[id(weight)]: (module, name)
        for module in twin.modules()
        for name, weight in module.named_parameters(recurse=False)
    }
    del memo
    for weight in places:
        weight.data = weight.new_empty(0)
    yield twin
    for weight, (module, name) in places.items():
        trained = getattr(module, name).detach().to(weight.dtype)
        weight.data = trained.full_tensor() if isinstance(trained, DTensor) else trained.clone()
        setattr(module, name, None)


@contextmanager
def set_aside(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    """Keep weights that nothing reads for a while in a temporary file."""
    weights = list(weights)
    stored = Spool(weight.detach().to("cpu", copy=True) for weight in weights)
    for weight in weights:
        weight.data = weight.new_empty(0)
    yield
    for weight, values in zip(weights, stored, strict=True):
        weight.data = values.to(weight.device)
