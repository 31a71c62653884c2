"""What becomes of an FSDP or DeepSpeed config. Only a backbone that learns is sharded, and all else runs as DDP."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from accelerate import Accelerator
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import nn
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor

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
    weights = {id(weight): weight for part in _with_unregistered(model) for weight in part.parameters()}
    memo |= {key: nn.Parameter(weight.data, weight.requires_grad) for key, weight in weights.items()}
    twin = copy.deepcopy(model, memo)
    for name, part in getattr(twin, "unregistered", {}).items():
        # FSDP shards what it finds among the submodules, and must find each weight once.
        twin._modules.clear()
        twin.add_module(name, part)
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


def _with_unregistered(model: nn.Module) -> list[nn.Module]:
    return [model, *getattr(model, "unregistered", {}).values()]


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
