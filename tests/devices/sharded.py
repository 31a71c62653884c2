"""Run `train` and `debias` under a launcher's config.

Each job runs to its end. If it has a fatal step, it runs once more with a fault there and a second start.
"""

import gc
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import transformers.trainer
from accelerate import Accelerator, PartialState
from accelerate.utils import patch_environment
from torch.distributed.tensor import DTensor

import card_hf
from tests import tiny
from tests.devices.launcher import argument, report, without_noise

TEXTS = tiny.TEXTS[:8]


class Killed(Exception):
    pass


def own_part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def held_weights():
    """The number of all weights that this process holds. A storage counts once, however many parameters use it."""
    gc.collect()
    parts = (own_part(each) for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter))
    return sum(
        {
            part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() // part.element_size() for part in parts
        }.values()
    )


def run(name, arguments, folder, fatal_step=None):
    found, prepare = {"steps": [], "types": {}}, Accelerator.prepare

    def largest(weights):
        return str(max(weights, key=lambda each: own_part(each).numel()).dtype)

    def watch_sharding(accelerator, first, *others, **options):
        if accelerator.is_fsdp2 and isinstance(first, torch.nn.Module):
            found["types"]["whole"] = largest(first.parameters())
        return prepare(accelerator, first, *others, **options)

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_, model, optimizer, **__):
            found["steps"].append(PartialState().distributed_type.value in ("FSDP", "DEEPSPEED"))
            if found["steps"][-1] and "held" not in found:
                found["held"] = held_weights()
                found["moments"] = sum(own_part(each["exp_avg"]).numel() for each in optimizer.state.values())
                found["types"]["learning"] = largest(each for each in model.parameters() if each.requires_grad)
            if len(found["steps"]) == fatal_step:
                raise Killed

    callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, Watch]
    with (
        patch.object(transformers.trainer, "DEFAULT_CALLBACKS", callbacks),
        patch.object(Accelerator, "prepare", watch_sharding),
        without_noise(),
    ):
        result = getattr(card_hf, name)(**arguments, output_dir=folder)
    return found | {"scores": result.scorer.score(None, TEXTS)}


if __name__ == "__main__":
    found = {}
    for key, (name, arguments, fatal_step) in argument()[Path.cwd().name].items():
        with patch_environment(**{"accelerate_mixed_precision": "no"} if key.endswith("exact") else {}):
            found[key] = run(name, arguments, f"{key}/whole")
            if fatal_step:
                with suppress(Killed):
                    run(name, arguments, f"{key}/resumed", fatal_step)
                found[key]["resumed"] = run(name, arguments, f"{key}/resumed")
    report(found)
