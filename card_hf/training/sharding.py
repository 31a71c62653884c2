"""What becomes of a launcher's FSDP or DeepSpeed config. Only a backbone that learns is sharded."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env, patch_environment, send_to_device
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from card_hf.data.spool import Spool
from card_hf.errors import InputError
from card_hf.model.backbones import loading_whole
from card_hf.model.configuration_card import CardConfig
from card_hf.model.modeling_card import is_trainable
from card_hf.training.precision import computing_in, widen

Module = TypeVar("Module", bound=nn.Module)

OWN_TYPES = {"mixed_precision": "no", **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval"), False)}
UNSHARDED = {"deepspeed_plugin": None, "hf_deepspeed_config": None, "fsdp_plugin_args": None}
# Without it, ZeRO-3 saves its parts and no model.
SAVES_WHOLE = {"stage3_gather_16bit_weights_on_model_save": True}


def sharding_of(args: TrainingArguments) -> str | None:
    """What the launcher or `args` ask for, in as much detail as decides the layout of a checkpoint."""
    if args.deepspeed_plugin is not None:
        return f"ZeRO-{args.deepspeed_plugin.zero_stage}"
    if args.fsdp_plugin_args is not None or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return f"FSDP {os.environ.get('FSDP_STATE_DICT_TYPE')}"
    return None


def join_processes(use_cpu: bool, timeout: int = 1800) -> torch.device:
    """Set up this process as the trainers will, under `accelerate launch` or alone, and return its device."""
    if use_cpu and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # `TrainingArguments` passes the timeout on only for accelerators.
        PartialState(cpu=True, timeout=timedelta(seconds=timeout))
    with loading_whole():
        device: torch.device = TrainingArguments(use_cpu=use_cpu, ddp_timeout=timeout, report_to="none").device
    return device


@contextmanager
def accelerate_state(own: Mapping[str, Any]) -> Iterator[None]:
    """Accelerate has one state for a process. The script's other trainers must find theirs as they left it."""
    full, partial = AcceleratorState._shared_state, PartialState._shared_state
    if own is full or not partial:
        yield
        return
    own_partial = {name: own[name] for name in partial if name in own}
    with patch.dict(full, own, clear=True), patch.dict(partial, own_partial, clear=True):
        yield


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """transformers may download a kernel when a layer first runs, unless the user has said otherwise."""
    with patch_environment(use_hub_kernels=os.environ.get("USE_HUB_KERNELS", "NO")):
        yield


class ShardingTrainer(Trainer):
    """Whatever the config says, its model is whole, keeps its types, and trains as under DDP.

    A backbone that learns is sharded for the length of `train`, in a stand-in. That keeps the heads in float32, as a
    config's mixed precision would round all of a model's weights.
    """

    model: Any
    # If not, a stock model is left to the config, as by any `Trainer`, and need not fit one device.
    ends_whole = True

    @property
    def may_shard(self) -> bool:
        return sharding_of(self.args) is not None and torch.distributed.is_initialized() and not self.args.use_cpu

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if sharding_of(args) is None:
            super().create_accelerator_and_postprocess()
        elif self.ends_whole or not self.may_shard or self.model.config.model_type == CardConfig.model_type:
            self._accelerate(OWN_TYPES | UNSHARDED, is_sharded=False)
        else:
            if args.deepspeed_plugin is not None:
                args.deepspeed_plugin.deepspeed_config["zero_optimization"] |= SAVES_WHOLE
            self._accelerate({}, is_sharded=True)

    def in_own_state(self) -> AbstractContextManager[None]:
        return accelerate_state(vars(self.accelerator.state))

    @contextmanager
    def lending(self, backbone: PreTrainedModel) -> Iterator[None]:
        if self.optimizer is not None:
            raise InputError("A backbone that is sharded needs a new optimizer. Pass optimizer_cls_and_kwargs instead.")
        whole, dtype = self.model, torch.bfloat16 if self.args.mixed_precision == "bf16" else backbone.dtype
        # Scaling the loss for float16 would need the config's mixed precision.
        dtype = torch.float32 if dtype == torch.float16 else dtype
        with _stand_in(whole, backbone) as learner, computing_in(learner, dtype, self.args.device):
            self._take(learner)
            with loading_whole(), patch_environment(accelerate_config_ds_fields=""):
                self._accelerate(OWN_TYPES | UNSHARDED | _only_sharding(self.args), is_sharded=True)
            if self.is_deepspeed_enabled:
                widen(learner)
            yield
            self.accelerator.free_memory()
            self._take(whole)
        whole.to(self.args.device)
        self.create_accelerator_and_postprocess()

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        # `Trainer` calls this after it has sharded the model, and before it loads a checkpoint.
        if self.ends_whole and self.is_fsdp_enabled:
            widen(self.model)
        return super().create_scheduler(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under a config that shards its checkpoints, `Trainer` would write no model, and not say so."""
        is_checkpoint = _internal_call and output_dir is not None
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled and not is_checkpoint else None
        whole = patch.object(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT) if plugin else nullcontext()
        with self.in_own_state(), whole:
            super().save_model(output_dir, _internal_call)

    def _prepare_input(self, data: Any) -> Any:
        """Under DeepSpeed `Trainer` would round the margins and the surrogates to the model's type."""
        return send_to_device(data, self.args.device)

    def _take(self, model: nn.Module) -> None:
        handler = self.callback_handler
        self.model = self.model_wrapped = handler.model = model
        self.optimizer = self.lr_scheduler = self.deepspeed = handler.optimizer = handler.lr_scheduler = None

    def _accelerate(self, changed: dict[str, Any], *, is_sharded: bool) -> None:
        """A new accelerator with a state of its own, as if the arguments were so `changed`."""
        # `accelerate launch` hands its config over through the environment.
        flags = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")
        with (
            patch_environment(**{name: is_sharded and parse_flag_from_env(name) for name in flags}),
            patch.multiple(self.args, create=True, **changed) if changed else nullcontext(),
            accelerate_state({}),
        ):
            PartialState(cpu=self.args.device.type == "cpu" and not is_sharded, backend=self.args.ddp_backend)
            super().create_accelerator_and_postprocess()
            self.accelerator.state = copy.copy(self.accelerator.state)


def _only_sharding(args: TrainingArguments) -> dict[str, Any]:
    """The arguments for a model that every process holds whole. Types and the optimiser remain the trainer's."""
    if args.deepspeed_plugin is not None:
        config = {
            "zero_optimization": args.deepspeed_plugin.deepspeed_config["zero_optimization"] | SAVES_WHOLE,
            "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "gradient_clipping": args.max_grad_norm,
        }
        return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}
    given = args.fsdp_plugin_args or {}
    if int(given.get("fsdp_version", os.environ.get("FSDP_VERSION", 1))) == 1:
        given = given | {"fsdp_version": 2, "reshard_after_forward": True, "forward_prefetch": None}
    return {"fsdp_plugin_args": given | {"cpu_ram_efficient_loading": False}}


def sharing_weights(module: Module) -> Module:
    """A copy with modules of its own around the same parameters and buffers."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


@contextmanager
def _stand_in(model: Module, backbone: nn.Module) -> Iterator[Module]:
    """A copy to be taken apart. `model` holds no weights meanwhile, and then gets the trained ones."""
    memo: dict[int, object] = {id(buffer): buffer for buffer in model.buffers()}
    # A scorer lends the model's config a padding id for the length of a call.
    memo |= {id(part.config): part.config for part in model.modules() if hasattr(part, "config")}
    weights = {id(weight): weight for weight in model.parameters()}
    memo |= {key: nn.Parameter(weight.data, weight.requires_grad) for key, weight in weights.items()}
    twin = copy.deepcopy(model, memo)
    inside = set(backbone.modules())
    for name, part in model.named_modules():
        # The frozen token decoder stays out, as the processes do not call it equally often.
        if isinstance(part, PreTrainedModel) and part not in inside and not is_trainable(part):
            owner, _, own_name = name.rpartition(".")
            inside |= set(part.modules())
            delattr(twin.get_submodule(owner), own_name)
            vars(twin.get_submodule(owner))[own_name] = part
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
        weight.data = _taken(getattr(module, name), weight.dtype)
        setattr(module, name, None)


def _taken(weight: Any, dtype: torch.dtype) -> Tensor:
    """All of a weight that may be sharded."""
    if isinstance(weight, DTensor):
        return weight.full_tensor().detach().to(dtype, copy=True)
    with import_module("deepspeed").zero.GatheredParameters(weight) if hasattr(weight, "ds_id") else nullcontext():
        whole: Tensor = weight.detach().to(dtype, copy=True)
    # DeepSpeed keeps hold of its weights.
    part = getattr(weight, "ds_tensor", weight)
    part.data = part.new_empty(0)
    return whole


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
