"""What training uses of other libraries beyond their public interfaces. An upgrade that drops one fails here."""

import inspect

import torch
import trl.trainer.utils
from accelerate.state import AcceleratorState, PartialState
from torch.utils import _pytree
from transformers import Trainer, TrainingArguments
from transformers.integrations import deepspeed


def test_one_process_can_be_kept_to_one_gpu(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    args._n_gpu = args.n_gpu + 1
    assert args.n_gpu == args._n_gpu


def test_save_model_tells_a_checkpoint_from_a_model():
    assert "_internal_call" in inspect.signature(Trainer.save_model).parameters


def test_a_conversion_that_fsdp_follows_can_pick_its_weights():
    layer = torch.nn.Linear(2, 2)
    layer._apply(lambda tensor: tensor.double() if tensor.ndim == 1 else tensor)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.float32, torch.float64)


def test_a_launchers_global_state_is_where_we_put_it_aside(tmp_path):
    state = Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path, use_cpu=True)).accelerator.state
    assert vars(state) is AcceleratorState._shared_state
    assert vars(PartialState()) is PartialState._shared_state
    assert "_hf_deepspeed_config_weak_ref" in deepspeed.is_deepspeed_zero3_enabled.__code__.co_names


def test_a_trainer_can_keep_the_types_of_its_inputs():
    assert "_prepare_input" in Trainer._prepare_inputs.__code__.co_names


def test_a_models_outputs_can_be_mapped():
    assert _pytree.tree_map(max, {"a": 1}, {"a": 2}) == _pytree.tree_map_only(int, lambda x: x + 1, {"a": 1})


def test_trl_lends_its_way_of_loading_a_model():
    assert list(inspect.signature(trl.trainer.utils.create_model_from_path).parameters)[:2] == [
        "model_id",
        "architecture",
    ]
